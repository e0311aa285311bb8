"""Finds, in the lines of the NAT log, the connections that had a public address and port at one time."""

import dataclasses
import datetime
from collections.abc import Iterable
from typing import NamedTuple

from l3agent.errors import L3AgentError
from l3agent.state import nat_log_lines

Time = datetime.datetime

# A lost line this near may be of the connection in question.
_NEAR = datetime.timedelta(minutes=5)
_READ_DELAY = datetime.timedelta(seconds=1)


@dataclasses.dataclass
class Connection:
    project_id: str | None
    router_id: str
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


class _Line(NamedTuple):
    time: Time
    is_end: bool
    connection: Connection

    @property
    def key(self) -> tuple[object, ...]:
        """The kernel lets one connection at a time have it."""
        it = self.connection
        return it.protocol, it.public_port, it.peer_address, it.peer_port


@dataclasses.dataclass
class Search:
    address: str
    port: int | None
    at: Time
    slack: datetime.timedelta
    damaged: int = 0
    # By router id, near that time.
    lost: dict[str, int] = dataclasses.field(default_factory=dict)
    has_seen_the_log: bool = False
    # By their text, as files may overlap while they are being rotated.
    _texts: dict[str, _Line] = dataclasses.field(default_factory=dict)

    def read(self, lines: Iterable[str]) -> None:
        wanted = f"{self.address}:{'' if self.port is None else self.port}"
        for text in lines:
            if nat_log_lines.MARKER in text:
                self.has_seen_the_log = True
                if wanted in text or "event=lost" in text:
                    try:
                        self._take(text)
                    except (KeyError, ValueError, TypeError):
                        self.damaged += 1

    def _take(self, text: str) -> None:
        fields = nat_log_lines.fields(text)
        if int(fields["nat_log"]) > nat_log_lines.FORMAT:
            raise L3AgentError(f"the log has lines of format {fields['nat_log']}", "use a later l3agent")
        time = Time.fromisoformat(fields["time"])
        if fields["event"] == "lost":
            if abs(time - self.at) < _NEAR + self.slack:
                self.lost[fields["router_id"]] = self.lost.get(fields["router_id"], 0) + int(fields["lines"])
            return
        (source, destination), (new_source, new_destination) = (
            [_end(end) for end in fields[name].split(">")] for name in ("original", "translated")
        )
        is_end = fields["event"] == "end"
        start = (Time.fromisoformat(fields["since"]) if "since" in fields else None) if is_end else time
        # Only what can hold that time, or can show that an earlier connection was over by then, is kept.
        if start and start > self.at + self.slack:
            return
        for direction, fixed, public, peer in (
            ("outbound", source, new_source, destination),
            ("inbound", new_destination, destination, source),
        ):
            if fixed != public and public[0] == self.address and self.port in (None, public[1]):
                whose = fields["project_id"] or None, fields["router_id"], fields["protocol"]
                connection = Connection(
                    *whose, direction, *fixed, *public, *peer, start, time if is_end else None
                )
                self._texts[direction + text[text.find(nat_log_lines.MARKER) :].strip()] = _Line(
                    time, is_end, connection
                )

    def connections(self) -> list[Connection]:
        """Those with a known end come first."""
        ended: list[Connection] = []
        unended: dict[tuple[object, ...], Connection] = {}
        # A start is stamped when it is read, so it may follow the end of a short connection.
        for line in sorted(
            self._texts.values(), key=lambda line: (line.time + line.is_end * _READ_DELAY, line.is_end)
        ):
            earlier = unended.pop(line.key, None)
            if not line.is_end:
                unended[line.key] = line.connection
            elif earlier and _is_another(earlier, line):
                unended[line.key] = earlier
                ended.append(line.connection)
            else:
                line.connection.start = line.connection.start or (earlier.start if earlier else None)
                ended.append(line.connection)
        first, last = self.at - self.slack, self.at + self.slack
        return [
            each
            for each in (*ended, *unended.values())
            if (each.start is None or each.start <= last) and (each.end is None or each.end >= first)
        ]


def _is_another(started: Connection, end: _Line) -> bool:
    """It took the port over just after that end."""
    ends = ((each.router_id, each.fixed_address, each.fixed_port) for each in (started, end.connection))
    return len(set(ends)) > 1 and started.start is not None and started.start >= end.time


def _end(text: str) -> tuple[str, int]:
    address, port = text.split(":")
    return address, int(port)
