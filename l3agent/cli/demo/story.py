"""Removes and restores each component, and shows what depends on it."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

from l3agent import loading
from l3agent.agent import offline
from l3agent.cli import output
from l3agent.cli.demo import cloud, guests
from l3agent.cli.demo.cloud import FLOATING, GATEWAY, OUTSIDE, VM_A, VM_B
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux_dataplane import LinuxDataplane, our_namespaces
from l3agent.errors import DataplaneError
from l3agent.features import registry
from l3agent.model.components import QUERIED_TYPES, ComponentType
from l3agent.model.host import HostSettings

_BOTH, _CENTRALIZED, _DISTRIBUTED = (
    frozenset(QUERIED_TYPES),
    frozenset([ComponentType.CENTRALIZED]),
    frozenset([ComponentType.DISTRIBUTED]),
)
_ACTS = [
    ("Build both components", _BOTH),
    ("Remove the centralized component", _DISTRIBUTED),
    ("Restore it", _BOTH),
    ("Remove the distributed component", _CENTRALIZED),
    ("Restore it", _BOTH),
]
# Seconds to wait for an answer that should come, and for one that should not.
_PATIENCE = {True: 3.0, False: 0.2}
_SILENCE = "no answer"


class _Probe(NamedTuple):
    name: str
    needs: frozenset[ComponentType]
    send: Callable[[float], str]
    working: str


def _seen(source: cloud.DemoPlacement, target: cloud.DemoPlacement, address: str, patience: float) -> str:
    peer = guests.round_trip(source, target, address, patience)
    return f"arrives from {peer}" if peer else _SILENCE


def _gateway(patience: float) -> str:
    return "answers" if guests.answers(OUTSIDE, GATEWAY.ip, patience) else _SILENCE


def _traffic(
    name: str,
    needs: frozenset[ComponentType],
    ends: tuple[cloud.DemoPlacement, cloud.DemoPlacement],
    to: cloud.DemoPlacement,
    seen: cloud.DemoPlacement,
) -> _Probe:
    return _Probe(name, needs, functools.partial(_seen, *ends, to.ip), f"arrives from {seen.ip}")


_PROBES = [
    _traffic("east-west    A to B", _DISTRIBUTED, (VM_A, VM_B), VM_B, VM_A),
    _traffic("floating IP  A to outside", _DISTRIBUTED, (VM_A, OUTSIDE), OUTSIDE, FLOATING),
    _traffic("floating IP  outside to A", _DISTRIBUTED, (OUTSIDE, VM_A), FLOATING, OUTSIDE),
    _traffic("SNAT         B to outside", _BOTH, (VM_B, OUTSIDE), OUTSIDE, GATEWAY),
    _Probe("gateway      outside to router", _CENTRALIZED, _gateway, "answers"),
]


def _program(engine: LinuxDataplane, title: str, sides: frozenset[ComponentType]) -> None:
    began = time.monotonic()
    host = HostSettings(cloud.HOST, "dvr_snat")
    report = offline.converge(
        cloud.DemoServer(sides),
        [{"id": cloud.ROUTER_ID}],
        host,
        engine.host.runtime.settings.conf,
        engine,
        prune=True,
        dry_run=False,
    )
    if report.failed:
        raise DataplaneError([*report.errors, *(e for outcome in report.outcomes for e in outcome.errors)][0])
    kinds = " ".join(name.partition("-")[0] + "-" for name in our_namespaces())
    print(f"\n{title} ({(time.monotonic() - began) * 1000:.0f} ms; namespaces: {kinds})")


def _check(probe: _Probe, sides: frozenset[ComponentType]) -> bool:
    should_work = probe.needs <= sides
    expected, seen = probe.working if should_work else _SILENCE, probe.send(_PATIENCE[should_work])
    verdict = (
        output.paint("ok", "green")
        if seen == expected
        else output.paint(f"WRONG: expected {expected}", "red")
    )
    print(f"  {probe.name:<33}{seen:<29}{verdict}", flush=True)
    return seen == expected


def tell() -> int:
    """Run it in the sandbox. Returns 1 if a probe is wrong."""
    print(
        f"A DVR router joins VM A ({VM_A.ip}, floating IP {FLOATING.ip}), VM B ({VM_B.ip})\n"
        f"and an outside host ({OUTSIDE.ip}). Its gateway is {GATEWAY.ip}."
    )
    results = []
    conf = loading.defaults(state_path=f"{netns.DIRECTORY}/state", interface_driver="linuxbridge")
    with contextlib.closing(LinuxDataplane(DataplaneSettings(conf), registry.driver_types())) as engine:
        engine.check()
        for place in (VM_A, VM_B, OUTSIDE):
            guests.boot(place)
        for title, sides in _ACTS:
            _program(engine, title, sides)
            results += [_check(probe, sides) for probe in _PROBES]
    print(f"\n{sum(results)} of {len(results)} probes were as expected.")
    return int(not all(results))
