"""The lines of the NAT log, as the agent writes them and `l3agent who` reads them."""

import datetime
import urllib.parse

from l3agent.state.nat_log import NatEvent

FORMAT = 1
MARKER = "nat_log="

_PROTOCOLS = {1: "icmp", 6: "tcp", 17: "udp", 33: "dccp", 47: "gre", 50: "esp", 132: "sctp", 136: "udplite"}


def timestamp(time: float) -> str:
    return datetime.datetime.fromtimestamp(time, datetime.UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def owner(project_id: str | None, router_id: str) -> str:
    return (
        f"project_id={urllib.parse.quote(project_id or '', safe='', errors='replace')}, router_id={router_id}"
    )


def line(event: NatEvent, whose: str) -> str:
    """`whose` comes from `owner`."""
    since = f", since={timestamp(event.since)}" if event.since else ""
    return (
        f"{MARKER}{FORMAT}, event={'end' if event.is_end else 'start'}, time={timestamp(event.time)}{since}, "
        f"{whose}, protocol={_PROTOCOLS.get(event.protocol, event.protocol)}, "
        f"original={'>'.join(event.original)}, translated={'>'.join(event.translated)}"
    )


def loss(time: float, whose: str, count: int) -> str:
    return f"{MARKER}{FORMAT}, event=lost, time={timestamp(time)}, {whose}, lines={count}"


def fields(text: str) -> dict[str, str]:
    """Whatever a syslog daemon has put before the line is skipped."""
    pairs = (field.partition("=") for field in text[text.find(MARKER) :].strip().split(", "))
    return {name: value for name, _, value in pairs}
