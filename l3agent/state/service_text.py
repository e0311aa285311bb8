"""Words for the state of a firewall group or a VPN connection, as `status` has it."""

from collections.abc import Mapping
from typing import Any


def condition(row: Mapping[str, Any]) -> str:
    """For people: why the resource does not work, and what a tunnel's SAs have carried."""
    used = "its SA is {sa_age_seconds} s old, with {bytes_in} bytes in and {bytes_out} out"
    return "; ".join(filter(None, [row.get("reason"), used.format(**row) if "bytes_in" in row else None]))
