"""Samples the tunnels for the metrics: pings to some of the peers, and two traces of the tunnel bridge."""

import contextlib
import random
import time
from collections.abc import Mapping

from l3agent.dataplane.ports import flows, tunnels
from l3agent.dataplane.ports.flows import FlowTrace
from l3agent.dataplane.ports.ovsdb import DEAD_VLAN
from l3agent.dataplane.ports.queries import Records, control_channel, having
from l3agent.dataplane.ports.tunnels import SMALL, Tunnel
from l3agent.errors import DataplaneError
from l3agent.model.values import IP
from l3agent.state.diagnostics import PeerFault, TunnelSample
from l3agent.state.network import outer_name

# This many peers have their turn in a sample, and at most this many that have failed are asked again.
_PEERS = 32
_SECONDS = 2.0
_FRAME = f"{flows.ICMP},dl_src=02:00:00:00:00:01,dl_dst=02:00:00:00:00:02"


class TunnelWatch:
    """A fault counts once two samples in a row have found it. One thread at a time may sample."""

    def __init__(self, bridge: str) -> None:
        self._bridge = bridge
        self._last_turn = ""
        self._failed: dict[IP, PeerFault] = {}
        # Until a peer has answered, silence may only mean that the underlay drops pings.
        self._pings_pass = False
        # The port and the peer for which the last traces failed.
        self._suspect: tuple[str, IP] | None = None

    def sample(self, remote: str, mtus: Mapping[str, int]) -> TunnelSample:
        peers: dict[IP, Tunnel] = {}
        paths: list[tuple[list[str], dict[IP, Tunnel]]] = []
        size, has_flows = SMALL, None
        mtus = {name: mtu for device, mtu in mtus.items() for name in (device, outer_name(device))}
        with contextlib.closing(Records(remote, time.monotonic() + _SECONDS)) as records:
            for kind in tunnels.HEADERS:
                if found := tunnels.read(records, kind):
                    wired = having("other_config", "network_type", kind), ["tag", "excludes", DEAD_VLAN]
                    ports = [row["name"] for row in records.select("Port", "name", *wired)]
                    if mtu := max((mtus.get(name, 0) for name in ports), default=0):
                        size = max(size, next(iter(found.values())).outer_size(mtu))
                    peers |= found
                    paths += [(ports, found)] if ports else []
            # What ovs-vswitchd does not tell stays unknown.
            with contextlib.suppress(DataplaneError):
                has_flows = self._has_flows(remote, records, paths) if paths else None
        return TunnelSample(len(peers), tuple(self._ping(peers, size).items()), has_flows)

    def _ping(self, peers: dict[IP, Tunnel], size: int) -> dict[IP, PeerFault]:
        before = {peer: fault for peer, fault in self._failed.items() if peer in peers}
        turn = sorted(peers.keys() - before, key=lambda peer: (peer <= self._last_turn, peer))[:_PEERS]
        self._last_turn = turn[-1] if turn else ""
        asked = [*before, *turn]
        answered = tunnels.ping((peers[peer] for peer in asked), size).answered
        self._pings_pass |= bool(answered)
        failed = [peer for peer in asked if self._pings_pass and (peer, size) not in answered]
        self._failed = {peer: "mtu" if (peer, SMALL) in answered else "silent" for peer in failed[:_PEERS]}
        return {peer: fault for peer, fault in self._failed.items() if peer in before}

    def _has_flows(
        self, remote: str, records: Records, paths: list[tuple[list[str], dict[IP, Tunnel]]]
    ) -> bool | None:
        """Tries one network and one tunnel. `paths` has the ports and the tunnels of each network type."""
        ports, peers = random.choice(paths)
        suspect, self._suspect = self._suspect, None
        name, peer = random.choice(ports), random.choice(list(peers))
        for names, others in paths:
            if suspect and suspect[0] in names and suspect[1] in others:
                (name, peer), peers = suspect, others
        tunnel, rows = peers[peer], records.select("Port", "other_config", ["name", "==", name])
        notes = rows[0]["other_config"] if rows else {}
        if not (tunnel.interface.ofport and {"tag", "segmentation_id"} <= notes.keys()):
            return None
        bridge = records.bridge_of(tunnel.interface)
        # This leaves out the many patches of trunks.
        patches = records.interfaces(["type", "==", "patch"], ["external_ids", "==", ["map", []]])
        patch = next((each for each in patches if records.bridge_of(each) == bridge), None)
        with contextlib.closing(control_channel(remote, records.deadline)) as control:
            inward = FlowTrace.of(control, bridge, f"{_FRAME},{tunnel.arrival(notes['segmentation_id'])}")
            if patch and inward.last_step(self._bridge):
                frame = f"{_FRAME},in_port={patch.ofport},dl_vlan={notes['tag']}"
                end = FlowTrace.of(control, bridge, frame).last_step(bridge)
                # A later table rightly drops it if no other host has the network.
                if not (end and (end.lacks_flow or (end.drops and end.table == 0))):
                    return True
        self._suspect = name, peer
        return False if suspect else None
