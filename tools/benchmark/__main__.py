"""Measure l3agent beside the stock agent and OVN, on the same work. See docs/reference/performance.md."""

import argparse
import os
import resource
import runpy
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lab.bgp import DAEMONS
from lab.hosts import Agent
from lab.waiting import LabError
from tools.benchmark import (
    announcements,
    building,
    failover,
    growth,
    ha_hosts,
    on_call,
    real_server,
    report,
    rivals,
    services,
    tenant,
)
from tools.benchmark.bench import SIZES, Bench
from tools.benchmark.clouds import CONTENDERS, Contender
from tools.benchmark.replay import HOST_OF
from tools.benchmark.results import Results

ROOT = Path(__file__).resolve().parents[2]
BOTH: tuple[Agent, ...] = ("l3agent", "stock")
OURS: tuple[Agent, ...] = ("l3agent",)

# One that yields takes turns with the other agent's run of it.
Scenario = Callable[[Bench, Any], Iterator[None] | None]

SCENARIOS: dict[str, tuple[Scenario, tuple[Contender, ...]]] = {
    **{kind: (partial(building.build, kind=kind, veth=False), BOTH) for kind in HOST_OF},
    **{f"{kind}-veth": (partial(building.build, kind=kind, veth=True), BOTH) for kind in HOST_OF},
    "floating-ips": (growth.floating_ips, BOTH),
    "subnet-ports": (growth.subnet_ports, OURS),
    "greedy-tenant": (tenant.greedy_tenant, OURS),
    "failover": (partial(failover.failover, fast=False), BOTH),
    "failover-fast": (partial(failover.failover, fast=True), OURS),
    "ha-hosts": (partial(ha_hosts.ha_hosts, label="small"), BOTH),
    "ha-hosts-large": (partial(ha_hosts.ha_hosts, label="large"), OURS),
    **{f"move-{name}": (partial(announcements.move, daemon=name), OURS) for name in DAEMONS},
    **{f"host-loss-{name}": (partial(announcements.host_loss, daemon=name), OURS) for name in DAEMONS},
    "firewall": (services.firewall, BOTH),
    "vpn": (services.vpn, BOTH),
    "on-call": (on_call.on_call, OURS),
    "real-server": (real_server.real_server, BOTH),
    "rivals": (rivals.rivals, CONTENDERS),
    "scale-distributed": (partial(growth.scale, kind="distributed"), OURS),
    "scale-legacy": (partial(growth.scale, kind="legacy"), OURS),
}
# These have their own options, and their results are in the docs of what they measure.
SEPARATE = ("server", "segments")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/benchmark/run",
        description=__doc__,
        epilog="`run server` times the server plugin's queries, and `run segments` the Nova pre-filter.",
    )
    parser.add_argument(
        "scenarios", nargs="*", metavar="SCENARIO", help=f"by default all: {', '.join(SCENARIOS)}"
    )
    parser.add_argument("--agent", choices=CONTENDERS, help="run only this one")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument(
        "--results", type=Path, default=ROOT / ".benchmark.json", help="the file to merge the results into"
    )
    parser.add_argument(
        "--dir", type=Path, default=ROOT / ".benchmark", help="for logs; an earlier run's are deleted"
    )
    parser.add_argument("--report", action="store_true", help="run nothing: print the tables of --results")
    parser.add_argument(
        "--publish", type=Path, metavar="DIR", help="write the tables and the chart into performance.md there"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - SCENARIOS.keys():
        parser.error(f"no scenario is called {min(unknown)}: choose from {', '.join(SCENARIOS)}")
    return arguments


def _empty(directory: Path) -> None:
    marker = directory / "benchmark"
    if marker.is_file():
        shutil.rmtree(directory)
    directory.mkdir(parents=True, exist_ok=True)
    if any(directory.iterdir()):
        raise LabError(f"{directory} holds something other than a benchmark's logs: choose another --dir")
    marker.touch()


def _steps(scenario: Scenario, bench: Bench, agent: Contender) -> Iterator[None]:
    yield from scenario(bench, agent) or ()


def _run(arguments: argparse.Namespace, results: Results) -> list[str]:
    """Returns the scenarios that failed. What they had not checked is not recorded."""
    _empty(arguments.dir)
    # Open vSwitch holds a file for each port.
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    bench, failed = Bench(arguments.dir.resolve(), SIZES[arguments.size], results), []
    for name in arguments.scenarios or SCENARIOS:
        scenario, agents = SCENARIOS[name]
        print(name, flush=True)
        began = time.monotonic()
        runs = {a: _steps(scenario, bench, a) for a in agents if arguments.agent in (None, a)}
        while runs:
            for agent, steps in list(runs.items()):
                try:
                    next(steps)
                except StopIteration:
                    del runs[agent]
                except Exception:
                    traceback.print_exc()
                    failed.append(f"{name} ({agent})")
        print(f"  took {time.monotonic() - began:.0f} s", flush=True)
    return failed


def main() -> int:
    if sys.argv[1:2] and sys.argv[1] in SEPARATE:
        runpy.run_module(f"tools.benchmark.{sys.argv.pop(1)}", run_name="__main__")
        return 0
    arguments = _arguments()
    try:
        results = Results(arguments.results)
        failed = [] if arguments.report else _run(arguments, results)
    except LabError as error:
        print(error, file=sys.stderr)
        return 2
    print(report.tables(results), flush=True)
    if failed:
        print(f"Failed: {', '.join(failed)}. The logs are in {arguments.dir}.", file=sys.stderr)
    elif arguments.publish:
        report.publish(results, arguments.publish)
    return 1 if failed else 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    # The scripted server's threads would hold up the exit.
    os._exit(status)
