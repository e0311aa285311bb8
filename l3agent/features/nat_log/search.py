"""Finds, in the lines of the NAT log, the connections that had a public address and port at one time.

It reads the lines in the order of their times, and keeps only the connections that are open or that match.
"""

import dataclasses
import datetime
import heapq
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from l3agent.errors import L3AgentError
from l3agent.features.nat_log import lines
from l3agent.model.router import VmPort

Time = datetime.datetime

# A lost line this near may be of the connection in question.
_NEAR = datetime.timedelta(minutes=5)
# A start is stamped when it is read, so it may follow the end of a short connection.
_READ_DELAY = datetime.timedelta(seconds=1)
# The agent asks for a connection's port within half a minute. A much later answer proves nothing.
_LOOKUP_DELAY = datetime.timedelta(minutes=2)
_EPOCH = Time.fromtimestamp(0, datetime.UTC)
# The end of a connection that the kernel still tracks.
STILL_OPEN = Time(9500, 1, 1, tzinfo=datetime.UTC)
# A line this much older than one before it is out of order.
_DISORDER = datetime.timedelta(minutes=1)
_GAPS = {
    "agent_start": "the agent was not running for a while, and its end may have been missed",
    "agent_stop": "the agent was stopped before that time, and its end may have been missed",
    "lost": "lines of its router were lost, and its end may be among them",
}


@dataclasses.dataclass
class Connection:
    # The project of its VM's port, or else of its floating IP. None if the log does not say.
    project_id: str | None
    router_project_id: str | None
    router_id: str
    port: VmPort | None
    protocol: str
    # `outbound` if the fixed address opened it.
    direction: str
    fixed_address: str
    fixed_port: int
    public_address: str
    public_port: int
    peer_address: str
    peer_port: int
    # None if the log does not say.
    start: Time | None
    end: Time | None
    # Lines of format 1 have neither.
    host: str | None
    netns: str | None
    # Why it may not have been open at the time in question.
    doubt: str | None = None

    @property
    def key(self) -> tuple[object, ...]:
        """The kernel lets one connection at a time have it."""
        return self.protocol, self.public_port, self.peer_address, self.peer_port

    @property
    def owner(self) -> tuple[object, ...]:
        return self.router_id, self.fixed_address, self.fixed_port


class _Line(NamedTuple):
    time: Time
    event: str
    fields: dict[str, str]

    def concerns(self, connection: Connection) -> bool:
        """Whether a line about a host or a namespace is about the place of this connection."""
        own = {"host": connection.host, "netns": connection.netns}
        return all(value is None or self.fields.get(name, value) == value for name, value in own.items())


@dataclasses.dataclass
class _Tenure:
    """The times at which the server first and last said that an address is this port's."""

    port: VmPort | None
    first: Time
    last: Time


@dataclasses.dataclass
class Search:
    address: str
    port: int | None
    at: Time
    slack: datetime.timedelta
    damaged: int = 0
    # Those of other programs that hold the text of one of ours.
    foreign: int = 0
    # By router id, near that time.
    lost: dict[str, int] = dataclasses.field(default_factory=dict)
    # The time of the log's first line.
    _began: Time = STILL_OPEN
    _latest: Time = _EPOCH
    _open: dict[tuple[object, ...], Connection] = dataclasses.field(default_factory=dict)
    # By all that tells them apart, as files may overlap while they are being rotated.
    _ended: dict[tuple[object, ...], Connection] = dataclasses.field(default_factory=dict)
    # By the id of each router that has had the address, what has befallen it. None is for whole hosts.
    _events: dict[str | None, list[_Line]] = dataclasses.field(default_factory=lambda: {None: []})
    # By router id and fixed address.
    _tenures: dict[tuple[str, str], list[_Tenure]] = dataclasses.field(default_factory=dict)

    def read(self, files: Iterable[Iterable[str]], live: Iterable[str] = ()) -> None:
        def order(line: _Line) -> Time:
            return line.time + _READ_DELAY * (line.event == "end")

        for line in heapq.merge(*map(self._lines, (*files, live)), key=order):
            self._latest = max(self._latest, line.time)
            try:
                self._take(line)
            except (KeyError, ValueError):
                self.damaged += 1

    def _lines(self, texts: Iterable[str]) -> Iterator[_Line]:
        wanted = f"{self.address}:{'' if self.port is None else self.port}"
        is_dated = False
        for text in (text for text in texts if lines.MARKER in text):
            if is_dated and wanted not in text and ", original=" in text:
                continue
            try:
                if (fields := lines.fields(text)) is None:
                    self.foreign += 1
                    continue
                if int(fields["nat_log"]) > lines.FORMAT:
                    raise L3AgentError(
                        f"the log has lines of format {fields['nat_log']}", "use a later l3agent"
                    )
                line = _Line(_time(fields["time"]), fields["event"], fields)
                self._began, is_dated = min(self._began, line.time), True
                yield line
            except (KeyError, ValueError):
                self.damaged += 1

    def _take(self, line: _Line) -> None:
        router_id = line.fields.get("router_id")
        if line.event in ("start", "end"):
            self._events.setdefault(line.fields["router_id"], [])
            for connection in self._connections_in(line):
                self._take_connection(connection)
        elif line.event == "port" and router_id in self._events:
            self._take_port(line)
        elif router_id in self._events:
            self._events[router_id].append(line)
        if line.event == "lost" and abs(line.time - self.at) < _NEAR + self.slack:
            self.lost[str(router_id)] = self.lost.get(str(router_id), 0) + int(line.fields["lines"])

    def _connections_in(self, line: _Line) -> Iterator[Connection]:
        fields, is_end = line.fields, line.event == "end"
        (source, destination), (new_source, new_destination) = (
            [_end(end) for end in fields[name].split(">")] for name in ("original", "translated")
        )
        start = (_time(fields["since"]) if "since" in fields else None) if is_end else line.time
        # Only what can hold that time, or can show that an earlier connection was over by then, counts.
        if start and start > self.at + self.slack:
            return
        # In format 1, `project_id` is the router's.
        projects = (
            (None, fields["project_id"])
            if fields["nat_log"] == "1"
            else (fields.get("project_id"), fields.get("router_project_id"))
        )
        port = VmPort(fields["port_id"], *[None] * 6) if "port_id" in fields else None
        for direction, fixed, public, peer in (
            ("outbound", source, new_source, destination),
            ("inbound", new_destination, destination, source),
        ):
            if fixed != public and public[0] == self.address and self.port in (None, public[1]):
                yield Connection(
                    projects[0] or None,
                    projects[1] or None,
                    fields["router_id"],
                    port,
                    fields["protocol"],
                    direction,
                    *fixed,
                    *public,
                    *peer,
                    start,
                    line.time if is_end else None,
                    fields.get("host"),
                    fields.get("netns"),
                )

    def _take_connection(self, now: Connection) -> None:
        if now.end is None:
            if now.start and now.start < self._latest - _DISORDER:
                now.doubt = "the log's lines are out of order, and its end may have come first"
            self._open[now.key] = now
            return
        earlier = self._open.pop(now.key, None)
        if earlier and earlier.owner != now.owner and earlier.start and earlier.start >= now.end:
            # It took the port over just after this end.
            self._open[now.key] = earlier
        elif earlier and earlier.owner == now.owner:
            now.start = now.start or earlier.start
            now.project_id, now.port = earlier.project_id or now.project_id, earlier.port or now.port
        if now.end >= self.at - self.slack:
            self._ended.setdefault((now.key, now.owner, now.direction, now.end), now)

    def _take_port(self, line: _Line) -> None:
        values = [line.fields.get(f"port_{name}") for name in VmPort.__struct_fields__[1:]]
        port = VmPort(line.fields["port_id"], *values) if "port_id" in line.fields else None
        tenures = self._tenures.setdefault((line.fields["router_id"], line.fields["address"]), [])
        if tenures and tenures[-1].port == port:
            tenures[-1].last = line.time
        else:
            tenures.append(_Tenure(port, line.time, line.time))

    def _name_port(self, connection: Connection, start: Time) -> None:
        """Go by the server's first answer after the start, if that port was there at the start."""
        tenures = self._tenures.get((connection.router_id, connection.fixed_address), ())
        tenure = next((each for each in tenures if each.last >= start), None)
        if tenure and (port := tenure.port) and tenure.first <= start + _LOOKUP_DELAY:
            was_there = (port.created_at or "") <= start.strftime("%Y-%m-%dT%H:%M:%SZ")
            if was_there:
                connection.port, connection.project_id = port, port.project_id

    def _follow(self, connection: Connection, start: Time) -> None:
        """Close a connection that has no end if its router has gone, and doubt it if the log has a gap."""
        events = (*self._events[None], *self._events[connection.router_id])
        later = sorted((e for e in events if e.time > start and e.concerns(connection)), key=lambda e: e.time)
        kept = {line.time for line in later if line.event == "kept"}
        is_seen = self.at <= start + self.slack
        for line in later:
            # A line of loss or of a stop dates its gap. A start does not tell when the agent had ended.
            is_seen |= (
                line.event in ("lost", "agent_stop", "gone")
                and line.time >= self.at + self.slack + _READ_DELAY
            )
            if line.event in _GAPS and not is_seen:
                connection.doubt = connection.doubt or _GAPS[line.event]
            if line.event == "gone" or (line.event == "agent_start" and line.time not in kept):
                connection.end = line.time
                return

    def connections(self) -> list[Connection]:
        """The connections that were open at the time. Those that have an end line come first."""
        # One may have ended after the kernel was read.
        over = {(c.key, c.owner, c.start) for c in self._ended.values() if c.end != STILL_OPEN}
        ended = (
            c for c in self._ended.values() if c.end != STILL_OPEN or (c.key, c.owner, c.start) not in over
        )
        found = [*ended, *self._open.values()]
        for each in found:
            if each.start is None:
                each.doubt = "the log does not say when it began"
            else:
                self._name_port(each, each.start)
                if each.end is None:
                    self._follow(each, each.start)
            each.end = None if each.end == STILL_OPEN else each.end
        return [each for each in found if each.end is None or each.end >= self.at - self.slack]

    def gaps(self) -> Iterator[str]:
        """Why the log may lack a connection of that time."""
        if self._began == STILL_OPEN:
            yield "the log has no NAT line at all: is snat_log in [agent] extensions?"
            return
        if self._began > self.at:
            yield f"the log reaches back only to {lines.timestamp(self._began.timestamp())}"
            return
        before = [line.event for line in self._events[None] if line.time <= self.at]
        after = [line.event for line in self._events[None] if line.time > self.at]
        # A start without a stop follows a crash, at a time that the log does not tell.
        if before[-1:] == ["agent_stop"] or after[:1] == ["agent_start"]:
            yield "the agent may not have been running at that time"
        for router, count in self.lost.items():
            yield f"{count} lines of router {router} were lost near that time"


def _time(text: str) -> Time:
    return Time.fromisoformat(text).replace(tzinfo=datetime.UTC)


def _end(text: str) -> tuple[str, int]:
    address, port = text.split(":")
    return address, int(port)
