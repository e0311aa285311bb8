"""`l3agent segments`: explain, audit and repair placement on routed networks."""

import argparse
import contextlib
import ipaddress
import math
import re
from collections.abc import Callable
from typing import Any

import msgspec

from l3agent.cli import arguments as cloud
from l3agent.cli import output
from l3agent.cli.arguments import new_parser
from l3agent.errors import L3AgentError
from l3agent.segments.audit import NEARLY_FULL_PERCENT, audit, repair
from l3agent.segments.explain import Explanation, explain_by_wiring, explain_instance, explain_router
from l3agent.segments.model import ROUTER_GATEWAY, FloatingIp, Nic, compute_owner
from l3agent.segments.snapshot import (
    Cloud,
    Snapshot,
    Unread,
    Wiring,
    read_floating_ips,
    read_snapshot,
    read_wiring,
    try_published,
)

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
DeadByHost = dict[str, list[FloatingIp]]


def _percent(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 100")
    return value


def _parser() -> argparse.ArgumentParser:
    parser = new_parser(
        "segments",
        "Explain, audit and repair placement on routed networks.",
        "l3agent segments audit",
        json=False,
        config=False,
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, summary: str, statuses: str, example: str, run: Any) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name,
            help=summary,
            allow_abbrev=False,
            description=f"{summary[0].upper()}{summary[1:]}.\nExit status: {statuses}.",
            epilog=f"example:\n  l3agent segments {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        cloud.add_cloud_argument(sub)
        sub.add_argument("--json", action="store_true", help="print JSON")
        sub.set_defaults(run=run, error=sub.error)
        return sub

    summary = "show which hosts can take something, and why each other cannot"
    statuses = "0 some host will do, 1 none will, 2 trouble"
    explain = command("explain", summary, statuses, "--network racks --fixed-ip 10.1.2.30", _explain)
    explain.add_argument("--network", action="append", default=[], help="boot on this network; repeatable")
    explain.add_argument("--port", action="append", default=[], help="boot with this port; repeatable")
    explain.add_argument("--server", help="move this server")
    explain.add_argument("--router", help="place this router")
    explain.add_argument(
        "--fixed-ip", type=ipaddress.ip_address, help="the address to have on the one --network"
    )
    explain.add_argument("--availability-zone", help="the boot's zone, for subnets with service types")

    statuses = "0 nothing or only notes, 1 errors or warnings, 2 trouble, or Nova or Placement is unreadable"
    check = command("audit", "compare Neutron, Nova and Placement", statuses, "--network racks", _audit)
    check.add_argument(
        "--nearly-full",
        type=_percent,
        default=NEARLY_FULL_PERCENT,
        metavar="PERCENT",
        help="warn of a segment with this much of its addresses in use (default: %(default)s)",
    )
    statuses = "0 nothing to do or all done, 1 a dry run with changes to make, 2 trouble or a failed change"
    sync = command("sync", "make Nova and Placement follow Neutron", statuses, "--apply", _sync)
    sync.add_argument("--apply", action="store_true", help="make the changes (default: only show them)")
    for sub in (check, sync):
        sub.add_argument("--network", action="append", help="only this network; repeatable")
    return parser


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.run is _explain:
        subjects = [arguments.network or arguments.port, arguments.server, arguments.router]
        if sum(map(bool, subjects)) != 1:
            arguments.error("give --server, or --router, or any number of --network and --port")
        if arguments.fixed_ip and len(arguments.network) != 1:
            arguments.error("--fixed-ip needs exactly one --network")
    with cloud.connect(arguments.os_cloud) as connection:
        return int(arguments.run(connection, arguments))


def _find(finder: Callable[..., Any], kind: str, name: str, **options: object) -> Any:
    import openstack.exceptions

    # The SDK would take an empty name for the whole collection.
    if name:
        with contextlib.suppress(openstack.exceptions.NotFoundException):
            return finder(name, ignore_missing=False, **options)
    raise L3AgentError(f"no {kind} has the name or id {name!r}")


def _network_id(connection: Any, name: str) -> str:
    return str(_find(connection.network.find_network, "network", name).id)


def _explain(connection: Any, arguments: argparse.Namespace) -> int:
    apis = Cloud(connection)
    unread = None
    if arguments.router:
        router = _find(connection.network.find_router, "router", arguments.router)
        ports = apis.neutron.ports(device_id=router.id, device_owner=ROUTER_GATEWAY)
        wiring = read_wiring(apis.neutron, {port.network_id for port in ports})
        gateways = [port.as_nic(ROUTER_GATEWAY) for port in ports]
        explanation = explain_router(gateways, bool(router.is_distributed), wiring)
        current = apis.neutron.router_hosts(router.id)
        moved, ips = "router_host", apis.neutron.floating_ips(router_id=router.id)
    else:
        nics, current = _instance_nics(connection, apis, arguments)
        wiring = read_wiring(apis.neutron, {nic.network_id for nic in nics})
        published = try_published(apis, wiring.segments)
        if isinstance(published, Unread):
            explanation, unread = explain_by_wiring(nics, wiring), published.reason
        else:
            explanation = explain_instance(nics, wiring, published)
        own_ports = [nic.port_id for nic in nics if nic.port_id]
        moved, ips = "port_host", apis.neutron.floating_ips(port_id=own_ports) if own_ports else []
    dead: DeadByHost = {}
    if ips:
        floating = read_floating_ips(apis.neutron, ips)
        dead = {v.host: found for v in explanation.verdicts if (found := floating.dead(**{moved: v.host}))}
    port_ids = (each.nic.port_id for each in explanation.decision.requirements)
    names = _segment_names(wiring) | apis.neutron.names("networks", wiring.networks)
    names |= apis.neutron.names("ports", filter(None, port_ids))
    if arguments.json:
        output.print_json(_as_json(explanation, current, dead) | {"names": names, "not_checked": unread})
    else:
        _print_explanation(explanation, current, dead, names)
        if unread:
            print("\nThese are Neutron's hosts. Nova and Placement were not read:", output.printable(unread))
    return 0 if any(not verdict.reasons for verdict in explanation.verdicts) else 1


def _instance_nics(
    connection: Any, apis: Cloud, arguments: argparse.Namespace
) -> tuple[list[Nic], list[str]]:
    """The NICs, and the hosts they are on now."""
    owner = compute_owner(arguments.availability_zone)
    if name := arguments.server:
        server = _find(connection.compute.find_server, "server", name, all_projects=True)
        ports = apis.neutron.ports(device_id=server.id, project_id=server.project_id)
        return [port.as_nic(owner) for port in ports], [server.compute_host] if server.compute_host else []
    ids = [_find(connection.network.find_port, "port", name).id for name in arguments.port]
    ports = apis.neutron.ports(id=ids) if ids else []
    for port in ports:
        if port.device_owner == ROUTER_GATEWAY:
            raise L3AgentError(f"port {port.id} is a router's gateway: use --router {port.device_id}")
    address = str(arguments.fixed_ip) if arguments.fixed_ip else None
    nics = [
        Nic(_network_id(connection, name), owner, requested_address=address) for name in arguments.network
    ]
    return [*nics, *(port.as_nic(owner) for port in ports)], [port.host for port in ports if port.host]


def _segment_names(wiring: Wiring) -> dict[str, str]:
    return {id: name for id, each in wiring.segments.items() if (name := each.name or each.physical_network)}


def _named(text: str, names: dict[str, str]) -> str:
    """Names are not unique, so the start of each id stays."""
    return _UUID.sub(lambda id: f"{names[id[0]]} ({id[0][:8]})" if id[0] in names else id[0], text)


def _as_json(explanation: Explanation, current: list[str], dead: DeadByHost) -> dict[str, object]:
    needs = [
        {
            "network_id": each.nic.network_id,
            "port_id": each.nic.port_id,
            "segments": each.segments,
            "aggregates": each.aggregates,
            "left_out": {entry.segment_id: entry.reason for entry in each.left_out},
            "problem": each.problem or None,
        }
        for each in explanation.decision.requirements
    ]
    hosts = [
        {
            "host": v.host,
            "eligible": not v.reasons,
            "current": v.host in current,
            "reasons": v.reasons,
            "dead_floating_ips": [
                {"id": ip.id, "address": ip.floating_ip_address} for ip in dead.get(v.host, ())
            ],
        }
        for v in explanation.verdicts
    ]
    return {"requirements": needs, "hosts": hosts}


def _print_explanation(
    explanation: Explanation, current: list[str], dead: DeadByHost, names: dict[str, str]
) -> None:
    requirements = explanation.decision.requirements
    for each in requirements:
        need = f"needs segment {' or '.join(each.segments)}" if each.segments else "has no segment to go to"
        first = f"{each.nic} {need}" + (f": {each.problem}" if each.problem else "")
        for line in (first, *(f"  {entry}" for entry in each.left_out)):
            print(output.printable(_named(line, names)))
    print("" if requirements else "No routed network restricts the host.\n")
    rows = (
        (
            v.host,
            "no" if v.reasons else "yes",
            "here" if v.host in current else "",
            _named("; ".join(v.reasons), names),
        )
        for v in explanation.verdicts
    )
    output.print_table(["HOST", "ELIGIBLE", "NOW", "WHY NOT"], rows)
    if dead:
        print("\nThese floating IPs would be held off their segment, and not announced:")
        rows_of_dead = ((host, ", ".join(ip.floating_ip_address for ip in ips)) for host, ips in dead.items())
        output.print_table(["HOST", "DEAD FLOATING IPS"], rows_of_dead)


def _snapshot(connection: Any, apis: Cloud, names: list[str] | None) -> Snapshot:
    return read_snapshot(apis, {_network_id(connection, name) for name in names} if names else None)


def _audit(connection: Any, arguments: argparse.Namespace) -> int:
    snapshot = _snapshot(connection, Cloud(connection), arguments.network)
    findings = audit(snapshot, arguments.nearly_full)
    faults = [finding for finding in findings if finding.severity != "note"]
    if arguments.json:
        output.print_json(
            {"segments": len(snapshot.wiring.segments), "findings": msgspec.to_builtins(findings)}
        )
    else:
        if findings:
            names = _segment_names(snapshot.wiring)
            rows = (
                (f.severity, f.kind, _named(f.segment_id or "", names), f.subject, f.detail) for f in findings
            )
            output.print_table(["SEVERITY", "KIND", "SEGMENT", "SUBJECT", "DETAIL"], rows)
        repairable = sum(bool(finding.repair) for finding in faults)
        print(
            f"Segments checked: {len(snapshot.wiring.segments)}. Errors and warnings: {len(faults)}."
            + (f" `l3agent segments sync` repairs {repairable}." if repairable else "")
        )
    if snapshot.unread and not snapshot.unread.absent:
        raise L3AgentError(
            f"the audit is incomplete, as Nova or Placement cannot be read: {snapshot.unread.reason}"
        )
    return 1 if faults else 0


def _sync(connection: Any, arguments: argparse.Namespace) -> int:
    apis = Cloud(connection)
    snapshot = _snapshot(connection, apis, arguments.network)
    if snapshot.unread:
        raise L3AgentError(f"Nova and Placement cannot be read: {snapshot.unread.reason}")
    findings = [finding for finding in audit(snapshot) if finding.repair]
    if arguments.apply:
        results = [(f, "failed" if error else "done", error) for f, error in repair(apis, snapshot, findings)]
    else:
        results = [(finding, "planned", None) for finding in findings]
    if arguments.json:
        changes = [
            {**msgspec.to_builtins(f), "status": status, "error": error} for f, status, error in results
        ]
        output.print_json({"changes": changes})
    elif results:
        rows = ((status, f.segment_id, f.subject, f.repair, error) for f, status, error in results)
        output.print_table(["STATUS", "SEGMENT", "SUBJECT", "CHANGE", "ERROR"], rows)
        if not arguments.apply:
            print("Nothing was changed. Add --apply to make these changes.")
    else:
        print("Nothing to repair.")
    if errors := [error for _, _, error in results if error]:
        raise L3AgentError(f"{len(errors)} of {len(results)} changes failed, the first with: {errors[0]}")
    return 1 if results and not arguments.apply else 0
