"""What `apply` and `plan` share: their arguments, their pass over the host, and their output."""

import contextlib
from pathlib import Path

from l3agent import loading
from l3agent.agent import extensions, offline
from l3agent.agent.offline import Report
from l3agent.agent.workers import saved_routers
from l3agent.cli import invocation, output, review
from l3agent.cli.arguments import new_parser
from l3agent.config.settings import host_settings
from l3agent.features import registry
from l3agent.host import exclusion
from l3agent.privsep import client
from l3agent.rpc.saved import SavedReplies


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
            help="for the L2 agent to wire new HA ports (default: 120)",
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
            on_waiting=lambda n: output.say(f"waiting for the L2 agent to wire the HA ports of {n} routers"),
        )
    reviewed = review.review(report)
    if arguments.json:
        output.print_json(reviewed)
    else:
        if dry_run:
            review.print_summary(reviewed)
        review.print_details(reviewed, report.names, "to make" if dry_run else "made")
    for line in reviewed["errors"]:
        output.say(f"l3agent {command}: {line}")
    return report
