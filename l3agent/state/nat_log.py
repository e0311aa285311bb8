"""What conntrack tells of translated connections."""

from typing import Annotated

from msgspec import Meta

from l3agent.model.namespace_id import NamespaceId
from l3agent.model.values import Value


class LogQuota(Value, frozen=True):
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


class NatEvents(Value, frozen=True):
    events: dict[NamespaceId, list[NatEvent]] = {}  # noqa: RUF012 (msgspec copies it)
    # Beyond a quota, or for lack of room.
    lost: dict[NamespaceId, int] = {}  # noqa: RUF012
