"""`l3agent handback`: give this host back to the stock agent."""

import contextlib
import shlex
import sys
import time

from l3agent.cli import output
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.dataplane import Dataplane

_DESCRIPTION = """Give this host back to the stock agent. It first names what tenants will lose, if anything.

Stop l3agent, run this, and start the stock agent when told to. It can be run again if it is interrupted.
Exit status: 0 done, 1 some namespaces are still ours, 2 trouble."""
_POLL_SECONDS = 0.25


def _warn(lines: list[str]) -> None:
    for line in lines:
        print(output.printable(line), file=sys.stderr, flush=True)


def _wait(dataplane: Dataplane, names: list[NamespaceId], timeout: float) -> list[NamespaceId]:
    """Returns the namespaces that the stock agent has not taken."""
    waiting, deadline = list(names), time.monotonic() + timeout
    while True:
        began = time.monotonic()
        if done := set(dataplane.hand_back(waiting, False)):
            waiting = [name for name in waiting if name not in done]
            print(f"handed back {len(names) - len(waiting)} of {len(names)} namespaces", flush=True)
            deadline = time.monotonic() + timeout
        if not waiting or time.monotonic() >= deadline:
            return waiting
        # Looking runs iptables-save, and must leave the stock agent most of the CPU.
        time.sleep(max(_POLL_SECONDS, min(time.monotonic() - began, 5)))


def main(argv: list[str]) -> int:
    parser = output.parser("handback", _DESCRIPTION, "l3agent handback")
    output.add_config_arguments(parser)
    parser.add_argument(
        "--timeout",
        type=float,
        default=600,
        metavar="SECONDS",
        help="give up when the stock agent takes no namespace for this long (default: 600)",
    )
    parser.add_argument(
        "--force", action="store_true", help="after the timeout, remove our rules from the rest all the same"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="only say what tenants would lose; it works while l3agent runs"
    )
    arguments = parser.parse_args(argv)
    if not arguments.timeout >= 0:
        parser.error("--timeout must be 0 or more")

    from l3agent import loading
    from l3agent.agent.workers import saved_routers
    from l3agent.cli import invocation
    from l3agent.host import exclusion, running
    from l3agent.privsep import client

    flags = invocation.choose(arguments.config).config
    if not arguments.config:
        print(output.printable(f"going by {shlex.join(flags) or 'the default config'}"), file=sys.stderr)
    conf = loading.load(flags)
    with (
        contextlib.nullcontext()
        if arguments.dry_run
        else exclusion.claim(conf.state_path, beside_stock=True),
        client.for_command(conf, flags) as dataplane,
    ):
        _warn(dataplane.hand_back_consequences())
        if arguments.dry_run:
            return 0
        saved_routers.discard(conf.state_path)
        saved_routers.discard_records(conf.state_path)
        names, warnings = dataplane.release_host()
        _warn(warnings)
        print(f"{len(names)} namespaces are ready: start the stock agent", flush=True)
        left = _wait(dataplane, names, arguments.timeout)
        if arguments.force:
            dataplane.hand_back(left, True)
        dataplane.flush()
    if left and not arguments.force:
        print(
            f"l3agent handback: the stock agent has not taken {', '.join(left)}: "
            "our rules still serve there. Check its log, then run this again",
            file=sys.stderr,
        )
        return 1
    running.forget(conf.state_path)
    print("nothing of l3agent is left on this host")
    return 0
