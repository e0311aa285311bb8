"""The NAT log's events, and their lines as the agent writes them and `l3agent who` reads them."""

import datetime
import re
import urllib.parse
from typing import Annotated

from msgspec import Meta

from l3agent.model.components import NamespaceId
from l3agent.model.values import IP, FeatureValue, Value
from l3agent.state.dataplane import Question
from l3agent.state.usage import protocol_name

EXTENSION = "snat_log"
FORMAT = 2
MARKER = "nat_log="
# Other programs log tenants' text, which may look like a line of ours. So only these may stand before one:
# our file's time, or the header that syslog or journalctl gives a message of this program.
_PROGRAM = r"(?:l3agent|neutron-l3-agent|__main__\.py|python[0-9.]*)"
_HEADER = re.compile(
    r"\ufeff?(?:|[0-9-]{10} [0-9:]{8} "
    rf"|(?:<[0-9]+>)?(?:[0-9]{{4}}-|[A-Z][a-z]{{2}} +[0-9])(?:[^:\s]|:(?=\S)| )* {_PROGRAM}(?:\[[0-9]+\])?: "
    rf"|<[0-9]+>1 \S+ \S+ {_PROGRAM} \S+ \S+ -  ?)"
)


class LogQuota(FeatureValue, frozen=True):
    """One namespace's share of the log, in lines."""

    per_second: Annotated[int, Meta(ge=1)]
    burst: Annotated[int, Meta(ge=1)]


class NatEvent(Value, frozen=True, array_like=True):
    time: float
    is_end: bool
    protocol: int
    # Source and destination, as `address:port`. For a ping, the port is its id.
    original: tuple[str, str]
    translated: tuple[str, str]
    # For an end, if the kernel knows when the connection began.
    since: float | None = None

    @property
    def translations(self) -> list[tuple[str, str]]:
        """The public and the fixed address of each end that is translated."""
        (source, destination), (new_source, new_destination) = (
            [end.partition(":")[0] for end in ends] for ends in (self.original, self.translated)
        )
        return [pair for pair in ((new_source, source), (destination, new_destination)) if pair[0] != pair[1]]


class NatEvents(FeatureValue, frozen=True):
    events: dict[NamespaceId, list[NatEvent]] = {}  # noqa: RUF012 (msgspec copies it)
    # Beyond a quota, or for lack of room.
    lost: dict[NamespaceId, int] = {}  # noqa: RUF012


class Tracked(Value, frozen=True):
    events: list[NatEvent]
    is_cut_short: bool = False


class Translations(Question[Tracked], frozen=True):
    """The connections that a namespace tracks with a public address and port, each as if it ended now."""

    answer_type = Tracked

    name: NamespaceId
    address: IP
    port: int | None


def timestamp(time: float) -> str:
    return datetime.datetime.fromtimestamp(time, datetime.UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def quoted(**values: object) -> str:
    """Fields for a line, without those that are None. No value can end its field or the line."""
    return "".join(
        f", {name}={urllib.parse.quote(str(value), safe=':', errors='replace')}"
        for name, value in values.items()
        if value is not None
    )


def place(host: str, name: NamespaceId) -> str:
    return quoted(host=host, router_id=name.owner_id, netns=name.partition("-")[0])


def line(event: str, time: float, more: str) -> str:
    """`more` comes from `quoted`."""
    return f"{MARKER}{FORMAT}, event={event}, time={timestamp(time)}{more}"


def connection(event: NatEvent, whose: str) -> str:
    """The line for the start or the end of a connection. `whose` comes from `quoted`."""
    since = f", since={timestamp(event.since)}" if event.since else ""
    ends = f"original={'>'.join(event.original)}, translated={'>'.join(event.translated)}"
    more = f"{since}{whose}, protocol={protocol_name(event.protocol)}, {ends}"
    return line("end" if event.is_end else "start", event.time, more)


def fields(text: str) -> dict[str, str] | None:
    """The fields of a line that has the marker. None if another program has written the line."""
    header, marker, rest = text.partition(MARKER)
    if not _HEADER.fullmatch(header):
        return None
    if MARKER in rest:
        raise ValueError("a line was cut short, and the next follows on it")
    pairs = (field.partition("=") for field in (marker + rest).strip().split(", "))
    return {name: urllib.parse.unquote(value) for name, _, value in pairs}
