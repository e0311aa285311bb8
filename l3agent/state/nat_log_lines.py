"""The lines of the NAT log, as the agent writes them and `l3agent who` reads them."""

import datetime
import re
import urllib.parse

from l3agent.state.nat_log import NatEvent

FORMAT = 2
MARKER = "nat_log="

_PROTOCOLS = {
    1: "icmp",
    6: "tcp",
    17: "udp",
    33: "dccp",
    47: "gre",
    50: "esp",
    58: "icmpv6",
    132: "sctp",
    136: "udplite",
}
# Other programs log tenants' text, which may look like a line of ours. So only these may stand before one:
# our file's time, or the header that syslog or journalctl gives a message of this program.
_PROGRAM = r"(?:l3agent|neutron-l3-agent|__main__\.py|python[0-9.]*)"
_HEADER = re.compile(
    r"\ufeff?(?:|[0-9-]{10} [0-9:]{8} "
    rf"|(?:<[0-9]+>)?(?:[0-9]{{4}}-|[A-Z][a-z]{{2}} +[0-9])(?:[^:\s]|:(?=\S)| )* {_PROGRAM}(?:\[[0-9]+\])?: "
    rf"|<[0-9]+>1 \S+ \S+ {_PROGRAM} \S+ \S+ -  ?)"
)


def timestamp(time: float) -> str:
    return datetime.datetime.fromtimestamp(time, datetime.UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def protocol_name(number: int) -> str:
    return _PROTOCOLS.get(number, str(number))


def quoted(**values: object) -> str:
    """Fields for a line, without those that are None. No value can end its field or the line."""
    return "".join(
        f", {name}={urllib.parse.quote(str(value), safe=':', errors='replace')}"
        for name, value in values.items()
        if value is not None
    )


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
