"""Choose the subcommand. Only that one is imported, so that `--help` and `status` start quickly."""

import importlib
import os
import sys
import warnings

import l3agent
from l3agent.errors import L3AgentError, one_line

STOCK_NAME = "neutron-l3-agent"
TROUBLE = 2
# Nothing is known to be wrong, but something could not be seen.
UNPROVEN = 3

COMMANDS = {
    "run": "run the agent",
    "keeper": "run the daemons for an agent in another container",
    "where": "find the router, project, VM and host of an address",
    "check": "check that a router or an address works, and name what is broken",
    "who": "find who was behind a public address and port, in the NAT log",
    "top": "list the routers and VMs with most connections and traffic",
    "status": "show whether the agent is ready, and each component's state",
    "show": "show a router's ports, addresses, NAT and drift",
    "trace": "follow a packet through this host's namespaces",
    "doctor": "check that this host and its config can run the agent",
    "host-files": "print the sudoers line, rootwrap filter and unit drop-in for this host",
    "drain": "hand this host's routers to others",
    "rebalance": "even out the active HA routers across the network hosts",
    "snapshot": "save the server's replies for `plan` and `apply`",
    "apply": "program this host once from saved replies",
    "plan": "show what `apply` would change",
    "demo": "build a DVR router in throwaway namespaces and send traffic through it",
    "handback": "hand this host back to the stock agent",
    "bindings": "show which hosts have a router's components, and why",
    "segments": "explain, audit and repair placement on routed networks",
}


def usage() -> str:
    rows = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: l3agent COMMAND [ARGUMENTS]\n\n{l3agent.__doc__}\n\ncommands:\n{rows}\n\n"
        "`l3agent COMMAND --help` has the arguments and an example.\n\n"
        "example:\n  l3agent demo"
    )


def main(argv: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    if os.path.basename(sys.argv[0]) == STOCK_NAME:
        arguments = ["run", *arguments]
    if not arguments:
        print(usage(), file=sys.stderr)
        return TROUBLE
    name, *rest = arguments
    if name in ("-h", "--help", "--version"):
        print(l3agent.__version__ if name == "--version" else usage())
        return 0
    if name not in COMMANDS:
        print(f"l3agent: no command {name!r}; choose from {', '.join(COMMANDS)}", file=sys.stderr)
        return TROUBLE
    if not sys.warnoptions:
        # The libraries' deprecation notices would bury a one-line error, and no operator can act on them.
        warnings.simplefilter("ignore")
    try:
        status: int = importlib.import_module(f"l3agent.cli.{name.replace('-', '_')}").main(rest)
        sys.stdout.flush()
    except L3AgentError as error:
        print(f"l3agent {name}: {one_line(error)}", file=sys.stderr)
        return TROUBLE
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Keep the interpreter's last flush quiet.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception:
        # Python's own status for this is 1, which `plan` and others use for an ordinary answer.
        import traceback

        traceback.print_exc()
        return TROUBLE
    return status
