"""Time our routed-network pre-filter and Nova's on one large network, with real Neutron and Placement.

Run it with: tools/benchmark/run segments
"""

import argparse
import collections
import ipaddress
import json
import statistics
import sys
import uuid
from typing import Any

from lab.waiting import LabError
from tests.fullstack.base import shared_lab
from tests.fullstack.segments import commands
from tests.fullstack.segments.stack import RoutedNetwork, Stack, neutron_config, register_switch

TARGET = 5


def build_network(stack: Stack, segments: int) -> RoutedNetwork:
    """Writes to Neutron's database, as through the API each subnet takes longer than the last."""
    network = RoutedNetwork(stack.lab.api, ["rack1"], project_id="benchmark")
    attributes = (
        "insert into standardattributes (resource_type, created_at, updated_at, description, revision_number)"
        " values ('{}', now(), now(), '', 0);"
    )
    statements = []
    for number in range(segments):
        segment = str(uuid.uuid4()) if number else network.segments["rack1"]
        if number:
            statements += [
                attributes.format("segments"),
                "insert into networksegments (id, network_id, network_type, physical_network,"
                f" segmentation_id, segment_index, standard_attr_id) values ('{segment}', '{network.id}',"
                f" 'vlan', 'rack1', {1000 + number}, {number}, last_insert_id());",
            ]
        for cidr in (f"10.{number // 256}.{number % 256}.0/24", f"2001:db8:{number:x}::/64"):
            prefix, subnet = ipaddress.ip_network(cidr), uuid.uuid4()
            statements += [
                attributes.format("subnets"),
                "insert into subnets (id, project_id, name, network_id, segment_id, ip_version, cidr,"
                f" enable_dhcp, standard_attr_id) values ('{subnet}', 'benchmark', '', '{network.id}',"
                f" '{segment}', {prefix.version}, '{prefix}', 0, last_insert_id());",
                "insert into ipallocationpools (id, subnet_id, first_ip, last_ip)"
                f" values (uuid(), '{subnet}', '{prefix[2]}', '{prefix[-2]}');",
            ]
    stack.lab.database.sql("\n".join(statements))
    status, _, error = commands.run(stack.clouds_yaml, "sync", "--apply", "--network", network.id)
    if status:
        raise LabError(error)
    return network


def summary(runs: list[dict[str, Any]]) -> dict[str, Any]:
    milliseconds = [1000 * run["seconds"] for run in runs]
    services = collections.Counter(
        "neutron" if "/v2.0/" in path else "placement" for path in runs[-1]["calls"]
    )
    return {
        "median_ms": round(statistics.median(milliseconds), 1),
        "min_ms": round(min(milliseconds), 1),
        "max_ms": round(max(milliseconds), 1),
        "neutron_calls": services["neutron"],
        "placement_calls": services["placement"],
    }


def measure(stack: Stack, network: RoutedNetwork, repeats: int) -> dict[str, Any]:
    variants = {"nova": {"stock": True}, "l3agent_cold": {"cold": True}, "l3agent_warm": {}}
    runs: dict[str, list[Any]] = {name: [] for name in variants}
    # They take turns, so that all see the same load. The first round warms the servers and the cache.
    for _ in range(repeats + 1):
        for name, options in variants.items():
            runs[name].append(stack.ask("run_pre_filter", nics=[{"network_id": network.id}], **options))
    answers = {tuple(map(frozenset, run["member_of"])) for each in runs.values() for run in each}
    if len(answers) != 1 or answers == {()}:
        raise LabError("the two filters do not ask for the same aggregates")
    return {name: summary(each[1:]) for name, each in runs.items()}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--segments", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()

    lab = shared_lab()
    stack = Stack(lab)
    stack.start(cache_seconds=3600)
    lab.server.use("router", neutron_config())
    stack.wait()
    stack.ask("add_compute", host="compute1")
    agent = register_switch(lab, "compute1", ["rack1"])
    try:
        results = measure(stack, build_network(stack, arguments.segments), arguments.repeats)
    finally:
        lab.database.sql(
            "delete from subnets where project_id = 'benchmark';"
            "delete networksegments from networksegments join networks on network_id = networks.id"
            " where project_id = 'benchmark' and segment_index > 0"
        )
        lab.wipe()
        lab.api.delete("agents", agent)
        stack.stop()
    ratio = results["nova"]["median_ms"] / results["l3agent_warm"]["median_ms"]
    print(json.dumps({"segments": arguments.segments, **results, "times_faster": round(ratio, 1)}, indent=2))
    return 0 if ratio >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
