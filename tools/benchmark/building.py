"""Building and restarting routers. Each scenario yields after a sample, so that its rivals take theirs."""

import contextlib
import statistics
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from lab.hosts import Agent
from tools.benchmark import floor
from tools.benchmark.bench import Bench
from tools.benchmark.machine import wait_for_calm
from tools.benchmark.replay import Kind
from tools.benchmark.rig import Rig

T = TypeVar("T")


def _in_turn(count: int, turns: int, sample: Callable[[], T]) -> Generator[None, None, list[T]]:
    """`count` samples, spread over as many turns as the rivals have."""
    samples = []
    for turn in range(turns):
        if turn * count % turns < count:
            wait_for_calm()
            samples.append(sample())
        yield
    return samples


def build(bench: Bench, agent: Agent, kind: Kind, *, veth: bool) -> Iterator[None]:
    """A running agent is given new routers in several rounds, and is then restarted.

    After each of l3agent's rounds, the floor is built on a host without an agent.
    """
    sizes, count = bench.sizes, bench.sizes.routers[agent]
    restarts, turns = sizes.restarts[agent], max(sizes.restarts.values())
    is_stock = agent == "stock"
    with Rig(bench, agent, kind, veth=veth, seat=is_stock) as rig, contextlib.ExitStack() as floor_host:
        bare = None if is_stock else floor_host.enter_context(Rig(bench, agent, kind, veth=veth, seat=2))
        first = rig.first_router(sizes.changes)
        rig.start()
        yield
        if not veth:
            alone = yield from _in_turn(restarts, turns, rig.restart)
            rig.check()
            bench.record(f"memory_mb.{kind}.first", agent, 1, [rig.host.megabytes()])
        if not veth and kind != "centralized":
            times = yield from _in_turn(sizes.changes, sizes.changes, lambda: rig.new_floating_ip(first))
            bench.record(f"floating_ip_ms.{kind}", agent, 1, times)
        cold, plain = [], []
        for _ in range(sizes.rounds):
            wait_for_calm()
            cold.append(rig.build(count) / count * 1000)
            if bare:
                wait_for_calm()
                plain.append(floor.build(bare, count) / count * 1000)
            yield
        rig.check()
        row = f"cold_ms.{kind}.{'veth' if veth else 'internal'}"
        bench.record(row, agent, count, cold)
        if bare:
            bare.check(proxies=False)
            bench.record(row, "floor", count, plain)
            floor_host.close()
        yield
        if veth:
            return
        total = len(rig.script.routers)
        bench.record(f"memory_mb.{kind}.all", agent, total, [rig.host.megabytes()])
        together = yield from _in_turn(restarts, turns, rig.restart)
        rig.check()
        one_router = statistics.median(restart.seconds for restart in alone)
        per_router = [(restart.seconds - one_router) / (total - 1) * 1000 for restart in together]
        bench.record(f"restart_ms.{kind}", agent, total, per_router)
        bench.record(f"restart_writes.{kind}", agent, total, [restart.writes for restart in together])
        yield
