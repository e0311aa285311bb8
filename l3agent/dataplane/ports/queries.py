"""One-off questions to OVSDB and ovs-vswitchd, with a deadline. They share nothing with the replica."""

import contextlib
import errno
import glob
import json
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from ovs import poller, stream

from l3agent.errors import DataplaneError

_LONGEST_ANSWER = 16 << 20


class Unseen(DataplaneError):
    """The switch cannot be asked this, which says nothing of its health."""


def run_directory() -> str:
    return os.environ.get("OVS_RUNDIR", "/var/run/openvswitch")


class Channel:
    """JSON-RPC. The ovs library's client has no deadline, and parses a character at a time."""

    def __init__(self, program: str, remote: str, deadline: float) -> None:
        self._program, self.deadline = program, deadline
        error, self._stream = stream.Stream.open(remote)
        if error:
            raise self._silence(os.strerror(error))

    def _silence(self, why: str) -> DataplaneError:
        return DataplaneError(
            f"Open vSwitch does not answer ({self._program}: {why})", f"start or restart {self._program}"
        )

    def _wait(self, error: int, event: int) -> None:
        if error != errno.EAGAIN:
            raise self._silence(os.strerror(error or errno.ECONNRESET))
        if (left := self.deadline - time.monotonic()) <= 0:
            raise self._silence("timed out")
        waiter = poller.Poller()
        self._stream.wait(waiter, event)
        waiter.timer_wait(int(left * 1000) + 1)
        waiter.block()

    def call(self, method: str, *params: object) -> Any:
        unsent, answer = json.dumps({"id": 0, "method": method, "params": params}).encode(), bytearray()
        while unsent:
            if (sent := self._stream.send(unsent)) < 0:
                self._wait(-sent, stream.Stream.W_SEND)
            unsent = unsent[max(sent, 0) :]
        while len(answer) < _LONGEST_ANSWER:
            error, data = self._stream.recv(1 << 18)
            if not data:
                self._wait(error, stream.Stream.W_RECV)
                continue
            answer += data
            if data.rstrip().endswith(b"}"):
                with contextlib.suppress(ValueError):
                    reply = json.loads(answer)
                    if reply.get("error") or "result" not in reply:
                        raise Unseen(f"{self._program} refuses {method}: {str(reply.get('error'))[:200]}")
                    return reply["result"]
        raise Unseen(f"{self._program} has too long an answer to {method}")

    def close(self) -> None:
        self._stream.close()


def control_channel(remote: str, deadline: float) -> Channel:
    """To the ovs-vswitchd whose OVSDB is at `remote`. One that was killed has left its socket behind."""
    directory = os.path.dirname(remote[5:]) if remote.startswith("unix:/") else run_directory()
    failure: DataplaneError = Unseen(
        f"ovs-vswitchd has no control socket in {directory}",
        "start it, or let the agent's container see that directory",
    )
    for path in glob.glob(f"{glob.escape(directory)}/ovs-vswitchd*.ctl"):
        try:
            if os.access(path, os.W_OK):
                return Channel("ovs-vswitchd", f"unix:{path}", deadline)
        except DataplaneError as error:
            failure = error
    raise failure


class Interface(NamedTuple):
    uuid: str
    name: str
    type: str
    # 0 while it has none.
    ofport: int
    is_down: bool
    options: dict[str, str]
    error: str


def _plain(cell: Any) -> Any:
    """A map becomes a dict, a UUID its text, and a set a list. A set of one comes as its element."""
    if not isinstance(cell, list):
        return cell
    kind, content = cell
    return dict(content) if kind == "map" else list(map(_plain, content)) if kind == "set" else content


def listed(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def having(column: str, key: str, value: str) -> list[Any]:
    return [column, "includes", ["map", [[key, value]]]]


class Records(Channel):
    """OVSDB's rows as they are now."""

    def __init__(self, remote: str, deadline: float) -> None:
        super().__init__("ovsdb-server", remote, deadline)

    def select(self, table: str, columns: str, *where: list[Any]) -> list[dict[str, Any]]:
        query = {"op": "select", "table": table, "where": where, "columns": columns.split()}
        result = self.call("transact", "Open_vSwitch", query)[0]
        if "rows" not in result:
            raise Unseen(f"OVSDB refuses a query: {str(result)[:200]}")
        return [{column: _plain(cell) for column, cell in row.items()} for row in result["rows"]]

    def interfaces(self, *where: list[Any]) -> list[Interface]:
        return [
            Interface(
                row["_uuid"],
                row["name"],
                row["type"],
                max(row["ofport"] or 0, 0),
                row["link_state"] == "down",
                row["options"],
                row["error"] or "",
            )
            for row in self.select("Interface", "_uuid name type ofport link_state options error", *where)
        ]

    def port_of(self, interface: Interface) -> dict[str, Any]:
        """Its Port row, with the name of its `bridge`. Empty if it has just gone."""
        owns = ["interfaces", "includes", ["uuid", interface.uuid]]
        for port in self.select("Port", "_uuid tag trunks vlan_mode other_config", owns):
            for bridge in self.select("Bridge", "name", ["ports", "includes", ["uuid", port["_uuid"]]]):
                return port | {"bridge": bridge["name"]}
        return {}

    def bridge_of(self, interface: Interface) -> str:
        return str(self.port_of(interface).get("bridge", ""))

    def members(self, bridge: str) -> Iterator[Interface]:
        """For a bridge with few ports."""
        for row in self.select("Bridge", "ports", ["name", "==", bridge]):
            for uuid in listed(row["ports"]):
                for port in self.select("Port", "interfaces", ["_uuid", "==", ["uuid", uuid]]):
                    for member in listed(port["interfaces"]):
                        yield from self.interfaces(["_uuid", "==", ["uuid", member]])
