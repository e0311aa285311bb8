"""`l3agent snapshot`: save the server's replies for `plan` and `apply`."""

import sys
from pathlib import Path

from l3agent import loading
from l3agent.cli import invocation, output
from l3agent.cli.arguments import new_parser
from l3agent.cli.snapshot import recording
from l3agent.config.settings import host_settings
from l3agent.dataplane.linux import netns
from l3agent.features import registry
from l3agent.model.namespace_id import NamespaceId
from l3agent.rpc.command_client import CommandRpcClient

_DESCRIPTION = """Save what the server says of this host's routers, for `l3agent plan` and `l3agent apply`.

It works beside either agent or none. It schedules no router, creates no port and saves no secret."""


def main(argv: list[str]) -> int:
    parser = new_parser("snapshot", _DESCRIPTION, "l3agent snapshot /var/tmp/net1")
    parser.add_argument("directory", metavar="DIR", type=Path, help="a new or empty directory")
    arguments = parser.parse_args(argv)

    recording.check_target(arguments.directory)
    conf = loading.load(invocation.choose(arguments.config).config)
    rpc = CommandRpcClient(conf)
    output.say(f"asking the server through {rpc.reach_broker()}")
    here = {name.owner_id for name in NamespaceId.among(netns.names()) if not name.is_fip}
    files, notes = recording.collect(
        rpc,
        host := host_settings(conf),
        registry.enabled(host, conf),
        here,
        rpc.max_timeout,
        lambda done, total: output.say(f"{done} of {total} routers"),
    )
    recording.write(arguments.directory, files)
    count = len(files["sync_routers"])
    if arguments.json:
        output.print_json({"directory": str(arguments.directory), "routers": count, "notes": notes})
        return 0
    output.print_labelled("note:", notes)
    print(output.printable(f"saved {count} routers of host {conf.host} in {arguments.directory}"))
    return 0
