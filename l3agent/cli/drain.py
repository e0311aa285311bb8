"""`l3agent drain`: hand this host's routers to others. Active members go first, and standbys last."""

import argparse
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from l3agent.cli import arguments as cloud
from l3agent.cli import invocation, output
from l3agent.cli.arguments import new_parser
from l3agent.cli.drain_results import NOT_DONE, NOT_TRIED, Moved
from l3agent.cli.invocation import ControlClient
from l3agent.errors import L3AgentError
from l3agent.state.handover import NO_LIVE_PEER, Fitness, Rejection

# Standbys carry no traffic.
_STANDBYS_AT_ONCE = 32
_HANDOVER_TIMEOUT, _TIMEOUT = 600, 30
# Gives the agent a command, with a timeout and arguments: through its socket, or through the broker.
Ask = Callable[..., Any]
Move = Callable[[list[str]], dict[str, Moved]]
_DESCRIPTION = """Hand the active HA routers to fit peers, withdraw the standbys, and take no new routers.

Each target is tested first, and a move that fails is undone. A router that cannot leave stays, and is listed.
Without --host and --move it needs no server. A drain lasts across restarts, until --undo.
Exit status: 0 done, 1 some routers have not left, 2 no agent is running or other trouble."""


@dataclasses.dataclass
class Row:
    router_id: str
    name: str | None
    # Its `ha_state`.
    was: str | None
    namespace: str
    outcome: Moved = NOT_TRIED

    def as_json(self) -> dict[str, Any]:
        return {"router_id": self.router_id, "name": self.name, "was": self.was, **vars(self.outcome)}


def _rows(status: dict[str, Any]) -> Iterator[Row]:
    for found in status["components"]:
        row = Row(found["router_id"], found["name"], found["ha_state"], found["namespace"])
        if found["kind"] in ("legacy", "centralized"):
            yield row
        elif found["state"] == "unconfirmed" and not found["kind"]:
            row.outcome = Moved("stays", "the server has not said what this router is")
            yield row


class Draining:
    """The order of a drain: the host is closed, and then active members, other routers and standbys go."""

    def __init__(self, ask: Ask, router: str | None, batch: int, dry_run: bool) -> None:
        self._ask, self._batch, self._dry_run = ask, batch, dry_run
        status = ask("status", _TIMEOUT, router=router)
        self.host: str = status["host"]
        self.was_drained = self.is_drained = bool(status.get("drained"))
        # No router is scheduled to a compute host, so it needs no closing.
        self._is_whole_host = router is None and status["mode"] in ("legacy", "dvr_snat")
        self.notes: list[str] = []
        if not status["synced"]:
            self.notes.append(
                "the agent has not finished its first sync: a router that it builds later is not included"
            )
        self._rows = list(_rows(status))
        self._has_stopped = False

    def _batches(self, rows: list[Row], size: int, what: str) -> Iterator[list[Row]]:
        for start in range(0, len(rows), size):
            if self._has_stopped:
                return
            if not start:
                output.say(f"0 of {len(rows)} {what}")
            batch = rows[start : start + size]
            yield batch
            self._has_stopped = any(row.outcome.stops_the_rest for row in batch)
            output.say(f"{start + len(batch)} of {len(rows)} {what}")

    def _that_were(self, *states: str | None) -> list[Row]:
        return [row for row in self._rows if row.was in states and row.outcome is NOT_TRIED]

    def _mark_host(self, drained: bool) -> None:
        if not self._is_whole_host or self._dry_run:
            return
        self.is_drained = drained
        self.notes += self._ask("set_host_drained", _TIMEOUT, drained=drained, admitted=None)

    def drain(self, move: Move | None) -> list[Row]:
        self._mark_host(drained=True)
        for row in self._that_were("drained"):
            row.outcome = Moved("drained")
        self._hand_over(self._that_were("active", "unknown"), self._batch, "active HA routers")
        if move:
            for batch in self._batches(self._that_were(None), self._batch, "routers without HA"):
                results = move([row.router_id for row in batch])
                for row in batch:
                    row.outcome = results.get(row.router_id, NOT_TRIED)
        else:
            for row in self._that_were(None):
                row.outcome = Moved("stays", "it is not an HA router")
        self._hand_over(self._that_were("standby", "unwired"), _STANDBYS_AT_ONCE, "standbys")
        return self._rows + self._latecomers()

    def _latecomers(self) -> list[Row]:
        """The routers that were on their way here when the host was closed."""
        if not self._is_whole_host or self._dry_run:
            return []
        known = {row.router_id for row in self._rows}
        late = [
            row for row in _rows(self._ask("status", _TIMEOUT, router=None)) if row.router_id not in known
        ]
        for row in late:
            row.outcome = Moved("stays", "it arrived during the drain: run the command again")
        return late

    def _hand_over(self, rows: list[Row], size: int, what: str) -> None:
        for batch in self._batches(rows, _STANDBYS_AT_ONCE if self._dry_run else size, what):
            if self._dry_run:
                self._rehearse(batch)
                continue
            refusals = self._ask("drain_members", _HANDOVER_TIMEOUT, namespaces=[r.namespace for r in batch])
            for row in batch:
                refusal = refusals.get(row.namespace)
                row.outcome = Moved.of_rejection(Rejection(**refusal)) if refusal else Moved("drained")

    def _rehearse(self, rows: list[Row]) -> None:
        answer = self._ask("rehearse", _HANDOVER_TIMEOUT, namespaces=[row.namespace for row in rows])
        # Only an active member has a successor. A standby leaves if its peer lives.
        successors = {name: Fitness(**fitness) for name, fitness in answer.items()}
        doubtful = [r.namespace for r in rows if successors.get(r.namespace, Fitness()).state == "unknown"]
        alone = self._ask("without_live_peer", _TIMEOUT, namespaces=doubtful) if doubtful else []
        for row in rows:
            successor = successors.get(row.namespace)
            if successor and successor.state == "unfit":
                row.outcome = Moved("stays", successor.reason)
            elif row.was == "unwired" or row.namespace not in doubtful:
                row.outcome = Moved("would drain")
            elif alone is None:
                row.outcome = Moved("would try", "the server does not say who its peers are")
            elif row.namespace in alone:
                row.outcome = Moved("stays", NO_LIVE_PEER)
            elif successor:
                row.outcome = Moved("would try", f"its successor is untested: {successor.reason}")
            else:
                row.outcome = Moved("would drain")

    def undo(self) -> list[Row]:
        rows = self._that_were("drained")
        for start in range(0, len(rows), _STANDBYS_AT_ONCE):
            batch = rows[start : start + _STANDBYS_AT_ONCE]
            names = [row.namespace for row in batch]
            reasons = {} if self._dry_run else self._ask("undrain", _HANDOVER_TIMEOUT, namespaces=names)
            for row in batch:
                reason = reasons.get(row.namespace)
                row.outcome = Moved(
                    "failed" if reason else "would rejoin" if self._dry_run else "rejoined", reason
                )
            output.say(f"{start + len(batch)} of {len(rows)} drained HA routers")
        self._mark_host(drained=False)
        return rows


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = new_parser(
        "drain", _DESCRIPTION, "l3agent drain && reboot\n  l3agent drain --host net1 --move --dry-run"
    )
    parser.add_argument("router", metavar="ROUTER", nargs="?", help="only this one: a name or an id's start")
    parser.add_argument("--host", help="drain that host, through the broker (default: this one)")
    parser.add_argument("--undo", action="store_true", help="rejoin as standbys, and take new routers again")
    parser.add_argument("--dry-run", action="store_true", help="change nothing, and show what would happen")
    cloud.add_move_arguments(parser)
    parser.add_argument("--to", metavar="HOST", help="where --move puts them (default: the least loaded)")
    parser.add_argument(
        "--batch", type=int, default=4, metavar="N", help="active routers at a time (default: 4)"
    )
    arguments = parser.parse_args(argv)
    if arguments.batch < 1:
        parser.error("--batch must be 1 or more")
    if arguments.host == "":
        parser.error("--host needs a name")
    if arguments.move and arguments.undo:
        parser.error("--undo moves no router back, so it takes no --move")
    if arguments.to and not arguments.move:
        parser.error("--to needs --move; for an HA router, see `l3agent rebalance --to`")
    return arguments


def _agents(config: list[str]) -> Callable[[str], Any]:
    """Connect to the broker, and return the way to each host's agent."""
    from l3agent import loading
    from l3agent.rpc.client import CommandRpcClient
    from l3agent.rpc.plugin_api import AgentApi

    rpc = CommandRpcClient(loading.load(invocation.choose(config).config))
    output.say(f"asking the agents through {rpc.reach_broker()}")
    return functools.partial(AgentApi, rpc)


def _print(rows: list[Row], notes: list[str], if_empty: str) -> None:
    cells = [
        (r.router_id[:8], r.name, r.was, o.result, o.reason or (o.to and f"to {o.to}"))
        for r in rows
        for o in [r.outcome]
    ]
    if cells:
        output.print_table(("ROUTER", "NAME", "WAS", "RESULT", "REASON"), cells)
    else:
        print(if_empty)
    output.print_labelled("note:", notes)


def main(argv: list[str]) -> int:
    arguments = _arguments(argv)

    agent_on = functools.cache(lambda: _agents(arguments.config))
    ask = agent_on()(arguments.host).ask if arguments.host else ControlClient(arguments.config).ask
    draining = Draining(ask, arguments.router, arguments.batch, arguments.dry_run)
    host = draining.host
    with contextlib.ExitStack() as stack:
        if arguments.undo:
            rows = draining.undo()
        elif arguments.move:
            from l3agent.cli.moves import Mover

            mover = Mover(
                stack.enter_context(cloud.connect(arguments.os_cloud)).network, agent_on(), arguments.wait
            )
            if mover.agent(host) is (arguments.to and mover.agent(arguments.to)):
                raise L3AgentError(f"--to names {host}, which is the host to drain")
            rows = draining.drain(
                lambda ids: mover.move(host, dict.fromkeys(ids, arguments.to), arguments.dry_run)
            )
        else:
            rows = draining.drain(None)
    is_drained = draining.is_drained
    if arguments.json:
        routers = [row.as_json() for row in rows]
        output.print_json({"routers": routers, "host": host, "drained": is_drained, "notes": draining.notes})
    else:
        if is_drained:
            draining.notes.append(f"{host} takes no new routers until `l3agent drain --undo`")
        elif draining.was_drained:
            draining.notes.append(f"{host} takes new routers again")
        _print(
            rows,
            draining.notes,
            "no HA router is drained" if arguments.undo else f"no router is scheduled to {host}",
        )
    return 1 if any(row.outcome.result in NOT_DONE for row in rows) else 0
