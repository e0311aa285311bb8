"""Time the plugin's queries beside the stock ones, on one MariaDB. See docs/reference/performance.md.

Run from the repository's root, as root, in an environment that has Neutron:

    tools/isolate python -m tools.benchmark.server
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from l3agent.cli.output import print_table
from lab.cloud import Lab
from tests.fullstack.plugin_support.server import Server
from tests.fullstack.plugin_support.topologies import uniform_cloud

COMPUTE_HOSTS = 100
PORTS = 10_000
CALLS = (("centralized", "net1"), ("distributed", "cmp1"))


def measure(server: Server, runs: int, method: str, **arguments: object) -> tuple[float, int]:
    """The median milliseconds of a call, with the encoding of its reply, and its SQL statements."""
    server.call(method, **arguments)
    statements = server.statements(method, **arguments)
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        server.call(method, **arguments)
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times), statements


def compare(
    server: Server, runs: int, case: str, stock: str, ours: str, **arguments: object
) -> dict[str, object]:
    stock_ms, stock_statements = measure(server, runs, stock, **arguments)
    plugin_ms, plugin_statements = measure(server, runs * 5, ours, **arguments)
    return {
        "case": case,
        "call": ours,
        "stock_ms": round(stock_ms),
        "plugin_ms": round(plugin_ms, 1),
        "speed_up": round(stock_ms / plugin_ms, 1),
        "stock_sql": stock_statements,
        "plugin_sql": plugin_statements,
    }


def fill(server: Server, routers: int, ports: int = 0) -> list[str]:
    """`ports` VMs are spread evenly over the routers and over 100 further compute hosts and cmp1."""
    server.reset()
    with server.rows() as rows:
        ids: list[str] = uniform_cloud(rows, routers)
        subnets = [subnet for subnet in rows.all["subnets"] if subnet["cidr"].startswith("10.")]
        hosts = ["cmp1", *(f"compute{number}" for number in range(COMPUTE_HOSTS))]
        for number in range(ports):
            rows.port([subnets[number % len(subnets)]], host=hosts[number % len(hosts)])
    server.sql("analyze table ports, ipallocations, ml2_port_bindings, routerports, floatingips")
    return ids


def run(server: Server, runs: int) -> list[dict[str, object]]:
    results = []
    for routers in (1, 50):
        ids = fill(server, routers)
        for kind, host in CALLS:
            case, call = f"{routers} routers".replace("1 routers", "1 router"), f"sync_{kind}_routers"
            results.append(compare(server, runs, case, "sync_routers", call, host=host, router_ids=ids))
    ids = fill(server, 50, PORTS)
    case = f"50 routers, {PORTS:,} ports"
    with server.option("router_auto_schedule", False):
        for kind, host in CALLS:
            results.append(compare(server, runs, case, "get_router_ids", f"get_{kind}_router_ids", host=host))
    one = {"host": "cmp1", "router_ids": ids[:1]}
    results.append(compare(server, runs, f"1 of {case}", "sync_routers", "sync_distributed_routers", **one))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=3, help="timed runs of each stock call (default: 3)")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        lab = Lab(Path(directory))
        for name in ("log", "run"):
            (lab.directory / name).mkdir()
        lab.control.boot(own_network=False)
        lab.database.start()
        results = run(Server("neutron"), arguments.runs)
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        print_table(list(results[0]), [list(result.values()) for result in results])


if __name__ == "__main__":
    main()
