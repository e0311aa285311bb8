"""What the NAT log, the connection limits and the traffic counters cost."""

import collections
import itertools
import socket
import time

from lab.config import Config
from lab.fabric import OUTSIDE
from lab.hosts import Agent
from lab.traffic import Poller
from lab.waiting import LabError, wait_for
from tests.functional.support.resources import Router
from tools.benchmark import packets
from tools.benchmark.bench import Bench
from tools.benchmark.replay import UPSTREAM
from tools.benchmark.rig import Rig

_LOG = "/var/lib/neutron/nat.log"
_MUTE = """add table ip mute; add chain ip mute udp_in { type filter hook input priority 0; }
add rule ip mute udp_in udp dport >= 10000 drop"""


def _log(rate_limit: int) -> Config:
    return {
        "agent": {"extensions": "snat_log"},
        "network_log": {"local_output_log_base": _LOG, "rate_limit": rate_limit},
    }


# The limits are too high to refuse anything.
_VARIANTS: dict[str, Config] = {
    "off": {},
    "counters": {"l3agent": {"traffic_counters": True}},
    "rate_limit": {"l3agent": {"max_new_connections_per_second": 1_000_000}},
    "count_limit": {"l3agent": {"max_connections_per_address": 1_000_000}},
    "log": _log(100),
}
# One address has this many connections open, at most, while new ones are timed.
_CONNECTIONS = 2000


def _restart(rig: Rig, extra: Config) -> None:
    rig.host.stop()
    rig.host.vary(extra)
    rig.start()


def _forwarding(bench: Bench, rig: Rig, router: Router) -> None:
    """The variants take turns, so that a slow minute of the machine falls on all of them."""
    sizes, guest, address = bench.sizes, rig.guest(router), UPSTREAM
    rates = collections.defaultdict(list)
    for _, (name, extra) in itertools.product(range(sizes.samples), _VARIANTS.items()):
        _restart(rig, extra)
        for (flows, count), _ in itertools.product(
            (("one_flow", sizes.packets), ("new_flows", min(sizes.packets, _CONNECTIONS))),
            range(sizes.rounds),
        ):
            rig.namespace(router).run("conntrack", "--flush")
            rate = packets.forwarding_rate(
                guest, OUTSIDE, address, count, new_flows=flows == "new_flows", device="ext"
            )
            rates[f"on_call.{name}.{flows}_kpps"].append(rate)
    for name, samples in rates.items():
        bench.record(name, "l3agent", 1, samples)


def _flood(rig: Rig, router: Router, count: int) -> None:
    with rig.guest(router).socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
        for port in range(count):
            sender.sendto(b"", (UPSTREAM, 10_000 + port))


def _lines_per_second(rig: Rig, router: Router, count: int) -> float:
    """From the first packet of a flood until its last line is in the file."""
    path = rig.host.path(_LOG)
    with path.open("rb") as log:
        log.seek(0, 2)
        began, lines = time.monotonic(), 0
        _flood(rig, router, count)

        def is_complete() -> bool:
            nonlocal lines
            text = log.read()
            if b"event=lost" in text:
                raise LabError("the NAT log lost lines within its quota")
            lines += text.count(b"event=start")
            return lines >= count

        wait_for(is_complete, "the lines")
        return lines / (time.monotonic() - began)


def on_call(bench: Bench, agent: Agent) -> None:
    sizes = bench.sizes
    with Rig(bench, agent, "legacy", veth=True) as rig:
        router, other = rig.script.add_routers(2)
        rig.start()
        rig.guest(router)
        rig.bypass_switch()
        # An answer to each packet would be timed too.
        OUTSIDE.run("nft", _MUTE)
        try:
            _forwarding(bench, rig, router)
            for name in ("off", "log"):
                _restart(rig, _VARIANTS[name])
                with Poller(lambda: _flood(rig, router, sizes.packets), 0):
                    samples = [rig.new_route(other) for _ in range(3 * sizes.samples)]
                bench.record(f"on_call.{name}.flooded_update_ms", agent, 1, samples)
                rig.namespace(router).run("conntrack", "--flush")
            _restart(rig, _log(1_000_000))
            samples = [_lines_per_second(rig, router, sizes.packets) for _ in range(sizes.rounds)]
            bench.record("on_call.log_lines", agent, sizes.packets, samples)
        finally:
            OUTSIDE.run("nft", "delete table ip mute")
