"""`l3agent trace`: a packet's way through this host."""

from l3agent.cli import output
from l3agent.cli.arguments import ROUTER_HELP, add_protocol, address, new_parser, protocol
from l3agent.cli.invocation import ControlClient

_DESCRIPTION = """Follow the first packet of a new connection through this host's namespaces. None is sent.

The answers come from the kernel's route look-ups and the rules that are loaded.
Exit status: 0 it gets through, 1 it is dropped or its fate is unknown, 2 trouble."""


def main(argv: list[str]) -> int:
    parser = new_parser("trace", _DESCRIPTION, "l3agent trace web 10.0.0.5 198.51.100.7 --tcp 443")
    parser.add_argument("router", metavar="ROUTER", help=ROUTER_HELP)
    parser.add_argument("source", metavar="SRC", type=address, help="the packet's source address")
    parser.add_argument("destination", metavar="DST", type=address, help="its destination address")
    add_protocol(parser)
    parser.add_argument(
        "--in", dest="device", metavar="DEVICE", help="the port that it arrives on (default: by SRC and DST)"
    )
    arguments = parser.parse_args(argv)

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
        output.print_labelled("note:", trace["caveats"])
        packet = f", as {trace['source']} to {trace['destination']}" if verdict == "leaves" else ""
        output.print_labelled(f"{verdict}:", [trace["reason"] + packet])
    return 0 if verdict in ("leaves", "local") else 1
