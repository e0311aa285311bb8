"""A command's parser, the arguments that commands share, and the cloud that `--os-cloud` names."""

import argparse
import contextlib
import ipaddress
from collections.abc import Iterator
from typing import Any

from l3agent.errors import L3AgentError, one_line

ROUTER_HELP = "a name, the start of an id, or an address"


def new_parser(
    command: str, description: str, example: str, *, json: bool = True, config: bool = True
) -> argparse.ArgumentParser:
    """Make a command's parser, with `--json` and the config's flags. As in oslo.config, a later file wins."""
    parser = argparse.ArgumentParser(
        prog=f"l3agent {command}",
        description=description,
        epilog=f"example:\n  {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON")
    for flag, name in (("--config-file", "FILE"), ("--config-dir", "DIR")) if config else ():
        text = f"a config {name.lower()} of the agent; may be repeated (default: the running agent's)"
        as_flag = f"{flag}={{}}".format
        parser.add_argument(
            flag, metavar=name, dest="config", action="append", default=[], type=as_flag, help=text
        )
    return parser


def address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip()))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an IP address") from None


def port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def add_protocol(parser: argparse.ArgumentParser) -> None:
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--tcp", metavar="PORT", type=port, help="to this TCP port (default: a ping)")
    kind.add_argument("--udp", metavar="PORT", type=port, help="to this UDP port")


def protocol(given: argparse.Namespace) -> dict[str, Any]:
    """The protocol and the port that the flags name, as the agent takes them."""
    return {
        "protocol": "tcp" if given.tcp else "udp" if given.udp else "icmp",
        "port": given.tcp or given.udp,
    }


def add_cloud_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--os-cloud", metavar="NAME", help="the entry of clouds.yaml (default: $OS_CLOUD)")


class _NamedCloud(argparse.Action):
    def __call__(self, parser: Any, given: argparse.Namespace, name: Any, flag: str | None = None) -> None:
        given.cloud, given.os_cloud = True, name


def add_whole_cloud(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cloud", action="store_true", help="ask the agents of the whole cloud, as an administrator"
    )
    text = "the entry of clouds.yaml (default: $OS_CLOUD); implies --cloud"
    parser.add_argument("--os-cloud", metavar="NAME", action=_NamedCloud, help=text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 3600:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and up to 3600")


def add_move_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--move", action="store_true", help="also move the routers without HA, each with an outage"
    )
    parser.add_argument(
        "--wait",
        type=_seconds,
        default=30,
        metavar="SECONDS",
        help="with --move: move a router back if it does not work after this long (default: 30)",
    )
    add_cloud_argument(parser)


def partial_view(connection: Any) -> L3AgentError | None:
    """The error to give if a connection's credentials may not see the whole cloud."""
    from l3agent.segments.neutron_api import Neutron
    from l3agent.segments.rest import Rest

    if why := Neutron(Rest("Neutron", connection.network)).why_partial():
        remedy = "use an administrator's credentials, scoped to a project"
        return L3AgentError(f"cannot see every project's resources, because {why}", remedy)
    return None


@contextlib.contextmanager
def connect(cloud: str | None, *, may_be_partial: bool = False) -> Iterator[Any]:
    """Yield an openstacksdk connection that sees the whole cloud, and turn its errors into ours."""
    import keystoneauth1.exceptions
    import openstack

    try:
        with openstack.connect(cloud=cloud, app_name="l3agent") as connection:
            if not may_be_partial and (error := partial_view(connection)):
                raise error
            yield connection
    except (openstack.exceptions.SDKException, keystoneauth1.exceptions.ClientException) as error:
        raise L3AgentError(f"{one_line(error)} (check --os-cloud, clouds.yaml and OS_* variables)") from error
