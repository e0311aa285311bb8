"""`l3agent handback`: give this host back to the stock agent."""

import contextlib
import shlex
import time

from l3agent import loading
from l3agent.agent import saved_routers
from l3agent.cli import invocation, output
from l3agent.cli.arguments import new_parser
from l3agent.host import running
from l3agent.model.components import NamespaceId
from l3agent.privsep import client
from l3agent.state.dataplane import Dataplane

_DESCRIPTION = """Give this host back to the stock agent. It first names what tenants will lose, if anything.

Stop l3agent, run this, and start the stock agent when told to. It can be run again if it is interrupted.
Exit status: 0 done, 1 some namespaces are still ours, 2 trouble."""
_POLL_SECONDS = 0.25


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
    parser = new_parser("handback", _DESCRIPTION, "l3agent handback", json=False)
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

    flags = invocation.choose(arguments.config).config
    if not arguments.config:
        output.say(f"going by {shlex.join(flags) or 'the default config'}")
    conf = loading.load(flags)
    claim = (
        contextlib.nullcontext() if arguments.dry_run else running.claim(conf.state_path, beside_stock=True)
    )
    with claim, client.for_command(conf, flags) as dataplane:
        for line in dataplane.hand_back_consequences() or ["nothing is known that tenants would lose here"]:
            output.say(line)
        if arguments.dry_run:
            return 0
        saved_routers.discard(conf.state_path)
        saved_routers.discard_records(conf.state_path)
        names, warnings = dataplane.release_host()
        for line in warnings:
            output.say(line)
        print(f"{len(names)} namespaces are ready: start the stock agent", flush=True)
        left = _wait(dataplane, names, arguments.timeout)
        if arguments.force:
            dataplane.hand_back(left, True)
        dataplane.flush()
    if left and not arguments.force:
        output.say(
            f"l3agent handback: the stock agent has not taken {', '.join(left)}: "
            "our rules still serve there. Check its log, then run this again"
        )
        return 1
    running.forget(conf.state_path)
    exception = ", but for what closes it to announced networks" if conf.l3agent.announced_networks else ""
    print(f"nothing of l3agent is left on this host{exception}")
    return 0
