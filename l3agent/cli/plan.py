"""`l3agent plan`: show what `apply` would change. `apply` shares its arguments, its pass and its output."""

import collections
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from l3agent import loading
from l3agent.agent import extensions, offline, saved_routers
from l3agent.agent.offline import Report
from l3agent.cli import invocation, output
from l3agent.cli.arguments import new_parser
from l3agent.cli.main import TROUBLE
from l3agent.config.settings import host_settings
from l3agent.features import registry
from l3agent.host import running
from l3agent.model.components import NamespaceId
from l3agent.privsep import client
from l3agent.rpc.saved import SavedReplies
from l3agent.state.namespace import Difference, Outcome

_SIGNS = {"add": ("+", "green"), "change": ("~", "yellow"), "remove": ("-", "red")}
_DAEMON_EFFECTS = {"add": "start", "change": "reload", "remove": "stop"}
_VERDICTS = {
    "trouble": ("red", "the plan is incomplete: see the errors"),
    "affects traffic": ("yellow", "it could affect traffic"),
    "routine": ("green", "all of it is routine"),
    "same": ("green", "the host is as the replies say"),
}
_NAMED_CONNECTIONS = 10
# No packet depends on the old value of these.
_HARMLESS = ("sysctl", "neighbour", "file", "nft counter")
_DESCRIPTION = (
    "Show what `apply` would change, and change nothing.\nExit status: 0 same, 1 differs, 2 trouble."
)


def affects_traffic(change: Difference) -> bool:
    """Whether a change to a live namespace could be felt. An addition is not, unless it limits."""
    if change.effect:
        return change.effect == "restart"
    if change.kind in _HARMLESS or change.feature == "traffic_counters":
        return False
    if change.action == "change":
        return change.kind not in ("daemon", "namespace")
    return change.action == "remove" or change.feature == "connection_limits"


def _changes(outcome: Outcome, report: Report) -> Iterator[dict[str, Any]]:
    name = next(iter(NamespaceId.among([outcome.namespace])), None)
    router_id = name.owner_id if name and not name.is_fip else None
    kinds = {change.action for change in outcome.changes if change.kind == "namespace"}
    is_new = "add" in kinds and "remove" not in kinds
    for change in outcome.changes:
        is_daemon = change.kind == "daemon"
        yield {
            "namespace": outcome.namespace or None,
            "action": change.action,
            "kind": change.kind,
            "what": change.what,
            "router_id": router_id,
            "router_name": report.names.get(router_id or ""),
            "affects_traffic": not is_new and affects_traffic(change),
            "effect": change.effect or (_DAEMON_EFFECTS[change.action] if is_daemon else None),
        }


def as_review(report: Report) -> dict[str, Any]:
    """The JSON form, from which the text is made too."""
    changes = [row for outcome in report.outcomes for row in _changes(outcome, report)]
    errors = report.errors + [f"{o.namespace}: {error}" for o in report.outcomes for error in o.errors]
    risky = sum(row["affects_traffic"] for row in changes)
    is_felt = risky or report.refused or (changes and report.advice)
    verdict = "affects traffic" if is_felt else "routine" if changes else "same"
    return {
        "verdict": "trouble" if errors else verdict,
        "summary": {
            "routers": len({row["router_id"] for row in changes} - {None}),
            "affect_traffic": risky,
            "routine": len(changes) - risky,
        },
        "changes": changes,
        "refused_connections": [msgspec.structs.asdict(row) for row in report.refused],
        "errors": errors,
        "unknown": report.unknown,
        "left_out": [
            {"namespace": name, "kind": item.kind, "id": item.id, "reason": item.reason}
            for name, item in report.left_out
        ],
        "advice": [
            {"router_id": id_, "text": text} for id_, lines in report.advice.items() for text in lines
        ],
        "skipped": [
            {"router_id": id_, "router_name": report.names[id_], "reason": reason}
            for id_, reason in report.skipped.items()
        ],
    }


def _place(row: dict[str, Any]) -> str:
    return output.printable(
        (row["namespace"] or "the switch") + (f" ({row['router_name']})" if row["router_name"] else "")
    )


def _line(row: dict[str, Any]) -> str:
    sign, colour = _SIGNS[row["action"]]
    effect = f" ({row['effect']})" if row["kind"] == "daemon" else ""
    return output.paint(output.printable(f"{sign} {row['kind']} {row['what']}{effect}"), colour)


def _print_refused(rows: list[dict[str, Any]]) -> None:
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault(
            (row["project_id"] or "unknown", row["router_id"], row["reason"], row["remedy"]), []
        ).append(row)
    for (project, router, reason, remedy), own in sorted(groups.items()):
        count = sum(row["count"] for row in own)
        lines = [
            f"project {project}, router {router} ({own[0]['router_name'] or 'no name'}): "
            f"{count} open connections would be dropped, each because {reason}",
            *(
                "  {count} {protocol} from {source} to {destination}".format(**row)
                + (f" port {row['port']}" if row["port"] else "")
                for row in own[:_NAMED_CONNECTIONS]
            ),
            *(["  and more, which --json lists"] if len(own) > _NAMED_CONNECTIONS else []),
            f"  remedy: {remedy}",
        ]
        print(*map(output.printable, lines), sep="\n")


def print_summary(review: dict[str, Any]) -> None:
    colour, words = _VERDICTS[review["verdict"]]
    summary, skipped = review["summary"], len(review["skipped"])
    print(
        output.paint(f"{review['verdict']}:", colour),
        words + (f"; {skipped} routers are skipped" if skipped else ""),
    )
    if review["changes"]:
        print(
            "{routers} routers: {affect_traffic} changes could affect traffic, {routine} are routine".format(
                **summary
            )
        )
    _print_refused(review["refused_connections"])
    for row in (row for row in review["changes"] if row["affects_traffic"]):
        print(f"  {_place(row)}: {_line(row)}")
    routine = (row for row in review["changes"] if not row["affects_traffic"])
    kinds = collections.Counter(
        f"{row['effect']} {row['what']}" if row["kind"] == "daemon" else f"{row['action']} {row['kind']}"
        for row in routine
    )
    if kinds:
        print("routine:", ", ".join(f"{kind} ({count})" for kind, count in kinds.most_common()), end="\n\n")


def print_details(review: dict[str, Any], names: dict[str, str | None], ending: str) -> None:
    place = None
    for row in review["changes"]:
        if place != (place := _place(row)):
            print(place)
        print(" ", _line(row))
    lines = [
        *(f"left as it is: {line}" for line in review["unknown"]),
        *("left out of {namespace}: {kind} {id}: {reason}".format(**row) for row in review["left_out"]),
        *(
            f"router {row['router_id']} ({names.get(row['router_id'])}): {row['text']}"
            for row in review["advice"]
        ),
        *("skipped router {router_id} ({router_name}): {reason}".format(**row) for row in review["skipped"]),
    ]
    count = len(review["changes"])
    print(*map(output.printable, lines), f"{count or 'no'} change{'s' * (count != 1)} {ending}", sep="\n")


def converge(command: str, description: str, argv: list[str]) -> Report:
    parser = new_parser(
        command, description, f"l3agent {command} --config-file /etc/neutron/l3_agent.ini saved/"
    )
    parser.add_argument("directory", metavar="DIR", type=Path, help="saved replies, with sync_routers.json")
    parser.add_argument("--prune", action="store_true", help="also remove the routers that DIR does not list")
    if command == "apply":
        parser.add_argument(
            "--wait",
            type=int,
            default=120,
            metavar="SECONDS",
            help="for the L2 agent to wire new HA ports, and those that announce (default: 120)",
        )
    arguments = parser.parse_args(argv)

    flags = invocation.choose(arguments.config).config
    conf = loading.load(flags)
    host = host_settings(conf)
    for name in registry.third_party(host):
        extensions.find(name)
    replies = SavedReplies(arguments.directory, registry.snapshot_parts())
    dry_run = command == "plan"
    loading.validate(conf)
    with contextlib.ExitStack() as stack:
        if not dry_run:
            stack.enter_context(running.claim(conf.state_path))
        dataplane = stack.enter_context(client.for_command(conf, flags))
        if not dry_run:
            dataplane.claim_host()
            saved_routers.discard(conf.state_path)
        dataplane.check()
        report = offline.converge(
            replies,
            replies.routers,
            host,
            conf,
            dataplane,
            prune=arguments.prune,
            dry_run=dry_run,
            wiring_timeout=None if dry_run else arguments.wait,
            on_waiting=lambda n: output.say(f"waiting for the L2 agent to wire the ports of {n} routers"),
        )
    reviewed = as_review(report)
    if arguments.json:
        output.print_json(reviewed)
    else:
        if dry_run:
            print_summary(reviewed)
        print_details(reviewed, report.names, "to make" if dry_run else "made")
    for line in reviewed["errors"]:
        output.say(f"l3agent {command}: {line}")
    return report


def main(argv: list[str]) -> int:
    report = converge("plan", _DESCRIPTION, argv)
    return TROUBLE if report.failed else int(report.differs)
