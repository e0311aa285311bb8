"""`l3agent drain`: hand this host's routers to others. Active members go first, and standbys last."""

import argparse
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from l3agent.cli import arguments as cloud
from l3agent.cli import output
from l3agent.cli.arguments import new_parser
from l3agent.cli.invocation import ControlClient
from l3agent.state.handover import NO_LIVE_PEER, Rejection

# Standbys carry no traffic.
_STANDBYS_AT_ONCE = 32
_HANDOVER_TIMEOUT = 900
Move = Callable[[list[str], bool], dict[str, str | Rejection]]
_DESCRIPTION = """Hand every active HA router to a live peer, and keep the standbys from taking over.

It needs no server. A router without a live peer stays, and is listed. A drain lasts across restarts,
until --undo. Exit status: 0 done, 1 some routers stay, 2 no agent is running or other trouble."""


@dataclasses.dataclass
class Row:
    namespace: str
    router_id: str
    name: str | None
    # Its `ha_state`.
    was: str | None
    result: str = "stays"
    reason: str | None = "not tried, since an earlier router does not work on its new host"
    to: str | None = None

    def settle(self, result: str, reason: str | None = None) -> None:
        self.result, self.reason = result, reason

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "namespace"}


class Draining:
    """The order of a drain: active members, routers without HA, and last the standbys."""

    def __init__(self, client: ControlClient, router: str | None, batch: int, dry_run: bool) -> None:
        self._client, self._batch, self._dry_run = client, batch, dry_run
        status = client.ask("status", router=router)
        self.host: str = status["host"]
        if not status["synced"]:
            output.say(
                "the agent has not finished its first sync: a router that it builds later is not included"
            )
        self._rows, self._unknown = [], []
        for found in status["components"]:
            row = Row(found["namespace"], found["router_id"], found["name"], found["ha_state"])
            if found["kind"] in ("legacy", "centralized"):
                self._rows.append(row)
            elif found["state"] == "unconfirmed" and not found["kind"]:
                row.settle("stays", "the server has not said what this router is")
                self._unknown.append(row)
        self._has_outage = False

    def _batches(self, rows: list[Row], size: int, what: str) -> Iterator[list[Row]]:
        for start in range(0, len(rows), size):
            if self._has_outage:
                return
            if not start:
                output.say(f"0 of {len(rows)} {what}")
            yield rows[start : start + size]
            output.say(f"{min(start + size, len(rows))} of {len(rows)} {what}")

    def _that_were(self, *states: str | None) -> list[Row]:
        return [row for row in self._rows if row.was in states]

    def _refuse(self, row: Row, refusal: Rejection) -> None:
        row.settle("failed" if refusal.is_outage else "stays", refusal.reason)
        self._has_outage |= refusal.is_outage

    def drain(self, move: Move | None) -> list[Row]:
        for row in self._that_were("drained"):
            row.settle("drained")
        active, standbys = self._that_were("active", "unknown"), self._that_were("standby", "unwired")
        if self._dry_run:
            self._rehearse(active + standbys)
        else:
            self._hand_over(active, self._batch, "active HA routers")
        if move:
            self._move(move)
        else:
            for row in self._that_were(None):
                row.settle("stays", "it is not an HA router")
        if not self._dry_run:
            self._hand_over(standbys, _STANDBYS_AT_ONCE, "standbys")
        return self._rows + self._unknown

    def _hand_over(self, rows: list[Row], size: int, what: str) -> None:
        for batch in self._batches(rows, size, what):
            refusals = self._client.ask(
                "drain_members", _HANDOVER_TIMEOUT, namespaces=[row.namespace for row in batch]
            )
            for row in batch:
                if row.namespace in refusals:
                    self._refuse(row, Rejection(**refusals[row.namespace]))
                else:
                    row.settle("drained")

    def _rehearse(self, rows: list[Row]) -> None:
        alone: list[str] | None = []
        for batch in self._batches(rows, 256, "HA routers"):
            if alone is not None:
                alone = self._client.ask("without_live_peer", namespaces=[row.namespace for row in batch])
            for row in batch:
                if alone is None:
                    row.settle("would try", "the server does not say who its peers are")
                elif row.namespace in alone and row.was != "unwired":
                    row.settle("stays", NO_LIVE_PEER)
                else:
                    row.settle("would drain")

    def _move(self, move: Move) -> None:
        for batch in self._batches(self._that_were(None), self._batch, "routers without HA"):
            results = move([row.router_id for row in batch], self._dry_run)
            for row in batch:
                if isinstance(result := results[row.router_id], Rejection):
                    self._refuse(row, result)
                else:
                    row.to = result
                    row.settle("would move" if self._dry_run else "moved")

    def undo(self) -> list[Row]:
        rows = self._that_were("drained")
        for batch in self._batches(rows, _STANDBYS_AT_ONCE, "drained HA routers"):
            names = [row.namespace for row in batch]
            reasons = (
                {} if self._dry_run else self._client.ask("undrain", _HANDOVER_TIMEOUT, namespaces=names)
            )
            for row in batch:
                reason = reasons.get(row.namespace)
                row.settle("failed" if reason else "would rejoin" if self._dry_run else "rejoined", reason)
        return rows


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = new_parser("drain", _DESCRIPTION, "l3agent drain && reboot")
    parser.add_argument("router", metavar="ROUTER", nargs="?", help="only this one: a name or an id's start")
    parser.add_argument("--undo", action="store_true", help="let the routers rejoin, as standbys")
    parser.add_argument("--dry-run", action="store_true", help="change nothing, and show what would happen")
    parser.add_argument("--move", action="store_true", help="also schedule the routers without HA elsewhere")
    parser.add_argument("--to", metavar="HOST", help="where --move puts them (default: the least loaded)")
    parser.add_argument(
        "--batch", type=int, default=4, metavar="N", help="active routers at a time (default: 4)"
    )
    cloud.add_cloud_argument(parser)
    arguments = parser.parse_args(argv)
    if arguments.batch < 1:
        parser.error("--batch must be 1 or more")
    if arguments.move and arguments.undo:
        parser.error("--undo moves no router back, so it takes no --move")
    if arguments.to and not arguments.move:
        parser.error("--to needs --move; for an HA router, see `l3agent rebalance --to`")
    return arguments


def main(argv: list[str]) -> int:
    arguments = _arguments(argv)

    draining = Draining(ControlClient(arguments.config), arguments.router, arguments.batch, arguments.dry_run)
    with contextlib.ExitStack() as stack:
        if arguments.undo:
            rows = draining.undo()
        elif arguments.move:
            from l3agent.cli.schedule import Mover

            network = stack.enter_context(cloud.connect(arguments.os_cloud)).network
            rows = draining.drain(Mover(network, draining.host, arguments.to).move)
        else:
            rows = draining.drain(None)
    if arguments.json:
        output.print_json({"routers": [row.as_json() for row in rows]})
    elif rows:
        cells = (
            (r.router_id[:8], r.name, r.was, r.result, r.reason or (r.to and f"to {r.to}")) for r in rows
        )
        output.print_table(("ROUTER", "NAME", "WAS", "RESULT", "REASON"), cells)
    else:
        print("nothing is drained" if arguments.undo else "no router is scheduled to this host")
    return 1 if any(row.result in ("stays", "failed") for row in rows) else 0
