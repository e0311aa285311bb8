"""The order of a drain: active members, routers without HA, and last the standbys."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from l3agent.cli import output
from l3agent.cli.control_client import ControlClient
from l3agent.state.handover import NO_LIVE_PEER, Rejection

# Standbys carry no traffic.
_STANDBYS_AT_ONCE = 32
_PATIENCE = 900

Move = Callable[[list[str], bool], dict[str, str | Rejection]]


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
                "drain_members", _PATIENCE, namespaces=[row.namespace for row in batch]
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
            reasons = {} if self._dry_run else self._client.ask("undrain", _PATIENCE, namespaces=names)
            for row in batch:
                reason = reasons.get(row.namespace)
                row.settle("failed" if reason else "would rejoin" if self._dry_run else "rejoined", reason)
        return rows
