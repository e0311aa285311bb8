"""What `apply` and `plan` share: their arguments, their pass over the host, and their output."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from l3agent.cli import output
from l3agent.config.settings import host_settings

if TYPE_CHECKING:
    from l3agent.agent.offline import Report


def _print(report: "Report", command: str, as_json: bool) -> None:
    from l3agent.cli import review

    reviewed = review.of(report)
    if as_json:
        output.print_json(reviewed)
    else:
        if command == "plan":
            review.print_summary(reviewed)
        review.print_details(reviewed, report.names, "made" if command == "apply" else "to make")
    for line in reviewed["errors"]:
        print(output.printable(f"l3agent {command}: {line}"), file=sys.stderr)


def _say_waiting(count: int) -> None:
    print(f"waiting for the L2 agent to wire the HA ports of {count} routers", file=sys.stderr, flush=True)


def converge(command: str, description: str, argv: list[str]) -> "Report":
    parser = output.parser(
        command, description, f"l3agent {command} --config-file /etc/neutron/l3_agent.ini saved/"
    )
    output.add_config_arguments(parser)
    parser.add_argument("directory", metavar="DIR", type=Path, help="saved replies, with sync_routers.json")
    parser.add_argument("--prune", action="store_true", help="also remove the routers that DIR does not list")
    parser.add_argument("--json", action="store_true", help="print JSON")
    if command == "apply":
        parser.add_argument(
            "--wait",
            type=int,
            default=120,
            metavar="SECONDS",
            help="for the L2 agent to wire new HA ports (default: 120)",
        )
    arguments = parser.parse_args(argv)

    from l3agent import loading
    from l3agent.agent import extensions, offline
    from l3agent.agent.workers import saved_routers
    from l3agent.cli import invocation
    from l3agent.features import registry
    from l3agent.host import exclusion
    from l3agent.privsep import client
    from l3agent.rpc.saved import SavedReplies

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
            stack.enter_context(exclusion.claim(conf.state_path))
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
            on_waiting=_say_waiting,
        )
    _print(report, command, arguments.json)
    return report
