"""The firewall's and the VPN's scenarios."""

import functools
import itertools
import select
import socket
import time
from collections.abc import Callable

from lab import services
from lab.fabric import OUTSIDE
from lab.hosts import Agent
from lab.namespaces import Netns
from lab.waiting import LabError, wait_equal, wait_for
from tests.functional.support.services import context_at, rule
from tools.benchmark.bench import Bench
from tools.benchmark.machine import EXTERNAL_VLAN, TIMEOUT
from tools.benchmark.rig import Rig

_FIRST_PORT, _PROBE_INTERVAL = 20_000, 0.001
# With many rules, the stock agent computes for over nine minutes.
_GIVE_UP_MS = 30_000


def _first_arrival(guest: Netns, address: str, port: int, trigger: Callable[[], None]) -> float:
    """Milliseconds from the trigger until a datagram from outside arrives, up to _GIVE_UP_MS."""
    with (
        guest.socket(socket.AF_INET, socket.SOCK_DGRAM) as server,
        OUTSIDE.socket(socket.AF_INET, socket.SOCK_DGRAM) as client,
    ):
        server.bind(("", port))

        def arrives(patience: float) -> bool:
            client.sendto(b"?", (address, port))
            return bool(select.select([server], [], [], patience)[0])

        if arrives(0.2):
            raise LabError(f"port {port} was open before its rule was cast")
        began = time.monotonic()
        trigger()
        # A slow agent is not to be slowed further.
        while not arrives(max(_PROBE_INTERVAL, (time.monotonic() - began) / 50)):
            if (time.monotonic() - began) * 1000 > _GIVE_UP_MS:
                return _GIVE_UP_MS
        return (time.monotonic() - began) * 1000


def firewall(bench: Bench, agent: Agent) -> None:
    """One rule of a group's ingress policy is changed."""
    extra = services.agent(bench.lab.directory / "etc", "fwaas_v2", "stock")
    with Rig(bench, agent, "legacy", veth=True, extra=extra) as rig:
        (router,) = rig.script.add_routers(1)
        rig.start()
        rig.check()
        group = rig.script.firewall_group(router.interfaces[:1])
        ports = itertools.count(_FIRST_PORT)

        def cast() -> None:
            group["status"] = "PENDING_UPDATE"
            message = group | {"add-port-ids": group["ports"], "del-port-ids": [], "port_details": {}}
            fanout = rig.replay.client.prepare(topic="firewall_agent", fanout=True, version="1.0")
            fanout.cast(
                {"project_id": "project"} | context_at(time.time()),
                "update_firewall_group",
                firewall_group=message,
                host="server",
            )

        cast()
        wait_equal("ACTIVE", lambda: group["status"], "the group's status", TIMEOUT)
        for label, count in (("small", 10), ("large", bench.sizes.firewall_rules)):
            others = [
                rule("allow", "tcp", 1000 + number, source_ip_address=f"172.16.{number % 250}.0/24")
                for number in range(count - 1)
            ]
            changing, samples = rule("allow", "udp"), []
            for port in itertools.islice(ports, bench.sizes.samples + 1):
                group["ingress_rule_list"] = [*others, changing | {"destination_port": str(port)}]
                samples.append(_first_arrival(rig.guest(router), router.floating_ips[0].address, port, cast))
                if samples[-1] == _GIVE_UP_MS:
                    if agent != "stock" or len(samples) == 1:
                        raise LabError(f"port {port} did not open")
                    break
                wait_equal("ACTIVE", lambda: group["status"], "the group's status", TIMEOUT)
            # The first cast brings the other rules.
            bench.record(f"firewall_ms.{label}", agent, count, samples[1:])


def vpn(bench: Bench, agent: Agent) -> None:
    """The memory that pairs of routers on one host take more once each has a tunnel to the other."""
    extra = services.agent(bench.lab.directory / "etc", "vpnaas")
    with Rig(bench, agent, "legacy", veth=True, extra=extra) as rig:
        pairs = [
            (*rig.script.add_routers(1), *rig.script.add_routers(1, inner="10.3.0.0/16"))
            for _ in range(bench.sizes.tunnel_pairs)
        ]
        rig.start()
        routers = [router for pair in pairs for router in pair]
        rig.host.connect({router.gateway.device("qg"): EXTERNAL_VLAN for router in routers})
        before = rig.host.megabytes(proportional=True)
        with rig.replay.lock:
            for pair in pairs:
                rig.script.tunnel(*pair, ["10.1.0.0/16"], ["10.3.0.0/16"])
        for router in routers:
            client = rig.replay.client.prepare(topic="ipsec_agent", server=rig.host.name, version="1.0")
            client.cast({"is_admin": True}, "vpnservice_updated", router={"id": router.id})
        for router in routers:
            uri = f"unix:///var/lib/neutron/ipsec/{router.id}/var/run/charon.vici"
            listing = functools.partial(rig.host.run, "swanctl", "--list-sas", "--uri", uri, check=False)
            wait_for(lambda ask=listing: "INSTALLED" in ask(), f"the tunnel of {router.id}", TIMEOUT)
        wait_for(
            lambda: all("PENDING" not in each["status"] for each in rig.script.vpn_services),
            "the statuses",
            TIMEOUT,
        )
        grown = rig.host.megabytes(proportional=True) - before
        bench.record("tunnel_mb", agent, len(routers), [grown / len(routers)])
