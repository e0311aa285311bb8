"""`l3agent snapshot`: save the server's replies for `plan` and `apply`."""

import sys
from pathlib import Path

from l3agent.cli import output
from l3agent.config.settings import host_settings
from l3agent.features import registry

_DESCRIPTION = """Save what the server says of this host's routers, for `l3agent plan` and `l3agent apply`.

It works beside either agent or none. It schedules no router, creates no port and saves no secret."""


def main(argv: list[str]) -> int:
    parser = output.parser("snapshot", _DESCRIPTION, "l3agent snapshot /var/tmp/net1")
    parser.add_argument("directory", metavar="DIR", type=Path, help="a new or empty directory")
    parser.add_argument("--json", action="store_true", help="print JSON")
    output.add_config_arguments(parser)
    arguments = parser.parse_args(argv)

    from l3agent import loading
    from l3agent.cli import invocation
    from l3agent.cli.snapshot import recording
    from l3agent.dataplane.linux import netns
    from l3agent.model.namespace_id import NamespaceId
    from l3agent.rpc.command_client import CommandRpcClient

    recording.check_target(arguments.directory)
    conf = loading.load(invocation.choose(arguments.config).config)
    rpc = CommandRpcClient(conf)
    print(f"asking the server through {rpc.reach_broker()}", file=sys.stderr, flush=True)
    here = {name.owner_id for name in NamespaceId.among(netns.names()) if not name.is_fip}
    files, notes = recording.collect(
        rpc,
        host := host_settings(conf),
        registry.enabled(host, conf),
        here,
        rpc.max_timeout,
        lambda done, total: print(f"{done} of {total} routers", file=sys.stderr, flush=True),
    )
    recording.write(arguments.directory, files)
    count = len(files["sync_routers"])
    if arguments.json:
        output.print_json({"directory": str(arguments.directory), "routers": count, "notes": notes})
        return 0
    for note in notes:
        print(output.paint("note:", "yellow"), output.printable(note))
    print(output.printable(f"saved {count} routers of host {conf.host} in {arguments.directory}"))
    return 0
