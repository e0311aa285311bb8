"""`l3agent trace`: a packet's way through this host."""

import argparse
import ipaddress

from l3agent.cli import output

_DESCRIPTION = """Follow the first packet of a new connection through this host's namespaces. None is sent.

The answers come from the kernel's route look-ups and the nftables table that is loaded.
Exit status: 0 it gets through, 1 it is dropped or its fate is unknown, 2 trouble."""
_VERDICTS = {"leaves": "green", "local": "green", "dropped": "red", "unknown": "yellow"}


def _address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an IP address") from None


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def main(argv: list[str]) -> int:
    parser = output.parser("trace", _DESCRIPTION, "l3agent trace web 10.0.0.5 198.51.100.7 --tcp 443")
    parser.add_argument("router", metavar="ROUTER", help="a name, or the start of an id")
    parser.add_argument("source", metavar="SRC", type=_address)
    parser.add_argument("destination", metavar="DST", type=_address)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--tcp", metavar="PORT", type=_port, help="to this TCP port (default: a ping)")
    kind.add_argument("--udp", metavar="PORT", type=_port, help="to this UDP port")
    parser.add_argument(
        "--in", dest="device", metavar="DEVICE", help="the port that it arrives on (default: by SRC and DST)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    output.add_config_arguments(parser)
    arguments = parser.parse_args(argv)

    from l3agent.cli.control_client import ControlClient

    trace = ControlClient(arguments.config).ask(
        "trace",
        router=arguments.router,
        source=arguments.source,
        destination=arguments.destination,
        protocol="tcp" if arguments.tcp else "udp" if arguments.udp else "icmp",
        port=arguments.tcp or arguments.udp,
        device=arguments.device,
    )
    verdict = trace["verdict"]
    if arguments.json:
        output.print_json(trace)
    else:
        for step in trace["steps"]:
            if step["kind"] == "arrive":
                print(step["namespace"])
            print(f"  {step['kind']:<8}{output.printable(step['text'])}")
        for caveat in trace["caveats"]:
            print(output.paint("note:", "yellow"), output.printable(caveat))
        packet = f", as {trace['source']} to {trace['destination']}" if verdict == "leaves" else ""
        print(output.paint(f"{verdict}:", _VERDICTS[verdict]), output.printable(trace["reason"] + packet))
    return 0 if verdict in ("leaves", "local") else 1
