"""`l3agent trace`: a packet's way through this host."""

from l3agent.cli import output
from l3agent.cli.arguments import ROUTER_HELP, add_protocol, address, protocol

_DESCRIPTION = """Follow the first packet of a new connection through this host's namespaces. None is sent.

The answers come from the kernel's route look-ups and the rules that are loaded.
Exit status: 0 it gets through, 1 it is dropped or its fate is unknown, 2 trouble."""
_VERDICTS = {"leaves": "green", "local": "green", "dropped": "red", "unknown": "yellow"}


def main(argv: list[str]) -> int:
    parser = output.parser("trace", _DESCRIPTION, "l3agent trace web 10.0.0.5 198.51.100.7 --tcp 443")
    parser.add_argument("router", metavar="ROUTER", help=ROUTER_HELP)
    parser.add_argument("source", metavar="SRC", type=address)
    parser.add_argument("destination", metavar="DST", type=address)
    add_protocol(parser)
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
        device=arguments.device,
        **protocol(arguments),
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
