"""Finds why Open vSwitch does not carry a port's frames."""

import contextlib
import functools
import random
import time
from collections.abc import Callable

from l3agent.dataplane.ports import flows, tunnels
from l3agent.dataplane.ports.flows import FlowTrace
from l3agent.dataplane.ports.ovsdb import vlan_fault
from l3agent.dataplane.ports.queries import (
    Channel,
    Interface,
    Records,
    Unseen,
    control_channel,
    having,
    listed,
)
from l3agent.dataplane.ports.tunnels import SMALL, Tunnel
from l3agent.errors import DataplaneError
from l3agent.model.values import IP, Mac
from l3agent.state.diagnostics import Finding, SwitchQuery, SwitchView

_SECONDS = 1.9
_WITNESSES = 3
_ORDER = ("port", "vlan", "flows", "uplink", "tunnel", "mtu")
# Where security groups stop one, the next is tried. Each of the last three passes them in some direction.
_FRAMES = (flows.ICMP, "udp,nw_ttl=64,udp_src=68,udp_dst=67", "dl_type=0x8035", "arp")
_RESTART = "restart the L2 agent (neutron-openvswitch-agent)"


class Diagnosis:
    """The answer to one question."""

    def __init__(self, bridge: str, remote: str, question: SwitchQuery) -> None:
        self._bridge, self._remote, self._question = bridge, remote, question
        self._deadline, self._opened = time.monotonic() + _SECONDS, contextlib.ExitStack()
        self._findings: list[Finding] = []
        self._leaves_as: Mac | None = None
        self._reaches_others: bool | None = None
        # The port's name in the switch.
        self.name: str | None = None

    def run(self) -> SwitchView:
        with self._opened:
            try:
                self._examine()
            except Unseen as error:
                text = f"the switch's flows cannot be read: {error.cause}"
                self._findings.append(Finding("flows", "unproven", text, error.remedy))
            except DataplaneError as error:
                self._findings.append(Finding.of_error("port", error))
        ordered = sorted(
            self._findings, key=lambda found: (found.level != "error", _ORDER.index(found.check))
        )
        return SwitchView(tuple(ordered), leaves_as=self._leaves_as, reaches_others=self._reaches_others)

    def _error(self, check: str, text: str, remedy: str) -> None:
        self._findings.append(Finding(check, "error", text, remedy))

    def _examine(self) -> None:
        # What is left of the time is for the pings.
        self._records = Records(self._remote, self._deadline - tunnels.PING_SECONDS - 0.1)
        self._opened.callback(self._records.close)
        question, network = self._question, self._find_port()
        if network is None or not (question.to_mac or question.from_mac or question.endpoint):
            return
        # The other end is on this host, or may be.
        endpoint = None if question.endpoint and tunnels.is_own(question.endpoint) else question.endpoint
        self._nearby = {
            mac: self._records.interfaces(having("external_ids", "attached-mac", mac))
            for mac in (question.to_mac, question.from_mac)
            if mac and not endpoint
        }
        kind, segment = network.get("network_type", ""), network.get("segmentation_id", "")
        here = self._nearby.get(question.to_mac, []) if question.to_mac else []
        if here := [each for each in here if self._records.port_of(each).get("tag") == self._tag]:
            self._leaves_as = question.mac
            # The port here may be a standby's, whose active member has the same MAC.
            self._send(f"to {here[0].name}", lambda trace: self._is_at(trace, *here) or self._goes_out(trace))
        elif kind in tunnels.HEADERS:
            self._through_tunnel(kind, segment, endpoint)
        elif kind in ("flat", "vlan"):
            self._through_uplink(network.get("physical_network", ""), segment if kind == "vlan" else None)
        else:
            raise Unseen("the L2 agent has noted no tunnel or physical network for the port")

    def _find_port(self) -> dict[str, str] | None:
        """What the L2 agent has noted of the port's network, if the port is plugged and wired."""
        records, port_id = self._records, self._question.port_id
        rows = [
            (each, records.port_of(each))
            for each in records.interfaces(having("external_ids", "iface-id", port_id))
        ]
        replug = "plug it again: a router's agent does that by itself, and a VM needs a hard reboot"
        if not (rows := [row for row in rows if row[1].get("bridge") == self._bridge]):
            self._error("port", f"port {port_id} is not plugged into {self._bridge}", replug)
            return None
        self._port, row = max(rows, key=lambda row: (bool(row[0].ofport), not row[0].is_down, row[0].ofport))
        self.name, self._tag = self._port.name, row["tag"]
        tags = listed(row["trunks" if row["vlan_mode"] == "trunk" else "tag"])
        fault = vlan_fault(tags, row["other_config"].get("tag"))
        if not self._port.ofport:
            why = self._port.error or "ovs-vswitchd has not taken it in"
            self._error("port", f"{self.name} is on {self._bridge}, but has no device there: {why}", replug)
        # The switch cannot see the link of an internal port in another namespace.
        elif self._port.is_down and self._port.type != "internal":
            remedy = "start the VM if it is off, or else set the device up"
            self._error("port", f"the link of {self.name} is down", remedy)
        elif fault or not tags:
            fault = fault or "has no VLAN, so the L2 agent has never wired it"
            remedy = f"see that the port is bound and enabled and the L2 agent alive, or {_RESTART}"
            self._error("vlan", f"{self.name} {fault}", remedy)
        return None if self._findings else dict(row["other_config"])

    def _through_tunnel(self, kind: str, segment: str, endpoint: IP | None) -> None:
        peers = tunnels.read(self._records, kind)
        tunnel = peers.get(endpoint) if endpoint else None
        if endpoint and not (tunnel and tunnel.interface.ofport):
            why = f": {tunnel.interface.error}" if tunnel and tunnel.interface.error else ""
            return self._error("tunnel", f"the switch has no {kind} tunnel to {endpoint}{why}", _RESTART)
        if tunnel is None:
            bridges = [self._records.bridge_of(each.interface) for each in list(peers.values())[:1]]
            return self._send("into a tunnel", lambda trace: bool(trace.tunnels), *bridges)
        bridge, ofport = self._records.bridge_of(tunnel.interface), tunnel.interface.ofport
        self._ping(tunnel, [each for each in peers.values() if each is not tunnel])
        self._send(f"into the tunnel to {endpoint}", lambda trace: ofport in trace.tunnels, bridge)
        self._receive(f"the tunnel from {endpoint}", bridge, tunnel.arrival(segment))

    def _ping(self, tunnel: Tunnel, others: list[Tunnel]) -> None:
        mtu, peer = self._question.mtu, tunnel.remote
        size = tunnel.outer_size(mtu) if mtu else SMALL
        witnesses = random.sample(others, min(len(others), _WITNESSES))
        answered, too_big = tunnels.ping([tunnel, *witnesses], size, peer)
        if (peer, SMALL) not in answered:
            size = SMALL
            self._error(
                "tunnel",
                f"the tunnel endpoint {peer} does not answer pings from {tunnel.local}: "
                "the path between them is cut, or a packet filter drops pings",
                "check the links, routes and packet filters between the two addresses",
            )
        elif (peer, size) not in answered:
            why = "are too big for this host's own device" if (peer, size) in too_big else "get no answer"
            self._error(
                "mtu",
                f"the tunnel endpoint {peer} answers pings of {SMALL} bytes, but those of {size} {why}, "
                f"and the network's MTU of {mtu} needs that size",
                f"raise the MTU between {tunnel.local} and {peer} to {size}, or lower the network's",
            )
        if witnesses or (peer, size) in too_big:
            self._reaches_others = any((each.remote, size) in answered for each in witnesses)

    def _through_uplink(self, physical_network: str, vlan: str | None) -> None:
        records = self._records
        patches = {each.name: each for each in records.interfaces(["type", "==", "patch"])}
        # The L2 agent names the two ends `int-` and `phy-`.
        ends = [each for each in patches.values() if each.name.startswith(("int-", "phy-"))]
        whole = [
            each
            for each in ends
            if (peer := patches.get(each.options.get("peer", ""))) and peer.options.get("peer") == each.name
        ]
        bridges = [records.bridge_of(each) for each in whole if each.name.startswith("phy-")]
        members = {bridge: list(records.members(bridge)) for bridge in bridges}
        if bridges and len(ends) > 2:
            # Only the flows tell which bridge has this network.
            flood = self._trace(self._bridge, self._from_port("ff:ff:ff:ff:ff:ff"), self._goes_out)[0]
            passing = [each for each in bridges if (step := flood.last_step(each)) and not step.drops]
            bridges = passing or ([] if len(whole) < len(ends) else bridges)
        if not bridges:
            text = f"no patch joins {self._bridge} to the bridge of the physical network {physical_network}"
            return self._error("uplink", text, f"check its bridge_mappings, and {_RESTART}")
        uplinks = self._uplinks(bridges[0], members[bridges[0]]) if len(bridges) == 1 else []
        if self._findings:
            return None
        self._send("out to the physical network", self._goes_out, *bridges)
        # Of a bond's members, only the switch knows which may receive.
        if len(uplinks) == 1:
            arrival = f"in_port={uplinks[0].ofport}" + (f",dl_vlan={vlan}" if vlan else "")
            self._receive(uplinks[0].name, bridges[0], arrival)

    def _uplinks(self, bridge: str, members: list[Interface]) -> list[Interface]:
        uplinks = [each for each in members if each.type not in ("patch", "internal")]
        # A host that routes the network itself has the bridge's own device up. A patch may lead to an uplink.
        is_routed = any(each.type == "internal" and not each.is_down for each in members)
        if sum(each.type == "patch" for each in members) > 1:
            return []
        if not uplinks and not is_routed:
            self._error(
                "uplink", f"{bridge} has no uplink port", f"add the host's network device to {bridge}"
            )
        elif uplinks and all(each.is_down or not each.ofport for each in uplinks):
            names = " and ".join(sorted(each.name for each in uplinks))
            state = "down" if any(each.ofport for each in uplinks) else "missing"
            remedy = "check the device, its cable and the port of the physical switch"
            self._error("uplink", f"the uplink of {bridge}, {names}, is {state}", remedy)
        return uplinks

    @functools.cached_property
    def _control(self) -> Channel:
        return self._opened.enter_context(contextlib.closing(control_channel(self._remote, self._deadline)))

    @functools.cached_property
    def _numbers(self) -> dict[str, dict[str, int]]:
        return flows.datapath_ports(self._control)

    def _goes_out(self, trace: FlowTrace) -> bool:
        beyond = (ports for bridge, ports in self._numbers.items() if bridge != self._bridge)
        return not trace.outputs.isdisjoint(number for ports in beyond for number in ports.values())

    def _is_at(self, trace: FlowTrace, *ports: Interface) -> bool:
        """A trunk's port is a patch to a bridge of its own."""
        if any(port.type == "patch" for port in ports) and self._goes_out(trace):
            return True
        return any(self._numbers.get(self._bridge, {}).get(port.name) in trace.outputs for port in ports)

    def _from_port(self, to_mac: str) -> str:
        return f"in_port={self._port.ofport},dl_src={self._question.mac},dl_dst={to_mac}"

    def _trace(
        self, bridge: str, fields: str, arrives: Callable[[FlowTrace], bool]
    ) -> tuple[FlowTrace, bool]:
        for frame in _FRAMES:
            trace = FlowTrace.of(self._control, bridge, f"{frame},{fields}")
            if (has_arrived := arrives(trace)) or not trace.is_filtered(self._bridge):
                return trace, has_arrived
        raise Unseen("security groups stop every frame that can be traced")

    def _send(self, where: str, arrives: Callable[[FlowTrace], bool], *onward: str) -> None:
        if to_mac := self._question.to_mac:
            trace, has_arrived = self._trace(self._bridge, self._from_port(to_mac), arrives)
            self._leaves_as = self._leaves_as or Mac(trace.new_source or self._question.mac)
            if not has_arrived:
                self._blame(trace, f"frames from {self.name} for {to_mac}", where, self._bridge, *onward)

    def _receive(self, origin: str, bridge: str, arrival: str) -> None:
        if (from_mac := self._question.from_mac) and not self._nearby.get(from_mac):
            fields = f"{arrival},dl_src={from_mac},dl_dst={self._question.mac}"
            trace, has_arrived = self._trace(bridge, fields, lambda trace: self._is_at(trace, self._port))
            if not has_arrived:
                what = f"frames from {from_mac} that come for {self.name} through {origin}"
                self._blame(trace, what, "to the port", bridge, self._bridge)

    def _blame(self, trace: FlowTrace, what: str, where: str, *path: str) -> None:
        step = trace.last_step(*path)
        if step is None:
            raise Unseen("ovs-vswitchd's trace names no table")
        if step.lacks_flow:
            text = f"{step.bridge} drops {what}: table {step.table} has no flow for them"
            return self._error("flows", text, f"{_RESTART}, which writes its flows anew")
        deed = f"drops {what}" if step.drops else f"does not send {what} {where}"
        remedy = f"delete that flow if it is not the L2 agent's, or else {_RESTART}"
        self._error(
            "flows", f"{step.bridge} {deed}: they end in table {step.table}, at `{step.flow[:200]}`", remedy
        )
