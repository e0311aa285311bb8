"""A feature's own nftables table. docs/design/nftables.md tells how it is compared and written."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self

from msgspec import Meta

from l3agent.model.values import Cidr, Resource, Value, Version, Word, merged

# The kernel counts a limit's bucket in nanoseconds times bytes, in 64 bits.
MAX_BYTES_PER_SECOND = 14_000_000_000
MAX_BURST = 2**32 - 1
# Beyond this a packet would cost less than a nanosecond, which the kernel takes for nothing.
MAX_PACKETS_PER_SECOND = 1_000_000_000

# In a rule, this word stands for a number from 1 to 65535 that changes with the table's `digest`.
REVISION = "REVISION"
# By IP version, what a rule calls its header.
IP_HEADERS: dict[Version, str] = {4: "ip", 6: "ip6"}
# A feature's chains mark packets ahead of ours: a metadata request gets its own mark afterwards.
BEFORE_OTHER_MARKS = -170

FeatureName = Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_]{0,39}\Z")]
# No word of nft's language has an underscore after its first letters.
Name = Annotated[str, Meta(pattern=r"^[a-z][a-z0-9]*_[A-Za-z0-9_.-]{1,200}\Z")]
_QUOTED = r'"[A-Za-z0-9_.*-]*"'
# Nothing in it can end the rule, the chain or the table.
RuleText = Annotated[str, Meta(pattern=rf"^([A-Za-z0-9_ .,:/@!=&|-]|{_QUOTED}|\{{[a-z0-9 .,:/-]*\}})+\Z")]
# In the form in which nft lists it.
Element = Annotated[str, Meta(pattern=rf"^([0-9a-f.:/ -]*|{_QUOTED})\Z")]


def counted(match: str, verdict: str, label: str) -> str:
    """A rule that `trace` and `show` tell of by its label. It counts until its chain is written again."""
    return f'{match} counter {verdict} comment "{label}"'.lstrip()


def hits_key(chain: str, label: str) -> str:
    """The name of a `counted` rule among a namespace's counters."""
    return f"rule {chain} {label}"


class FilterChain(Value, frozen=True):
    name: Name
    rules: tuple[RuleText, ...]
    # None for a chain that is only jumped to.
    hook: Literal["prerouting", "input", "forward", "output", "postrouting"] | None = None
    priority: Annotated[int, Meta(ge=-1000, le=1000)] = 0
    type: Literal["filter", "nat"] = "filter"


class NamedSet(Value, frozen=True):
    """A set, or with a type such as `ipv4_addr : limit` a map. A set's elements have the value ""."""

    name: Name
    type: Annotated[str, Meta(pattern=r"^[a-z0-9_]+( [.:] [a-z0-9_]+)*\Z")]
    elements: tuple[tuple[Element, Element], ...]
    interval: bool = False
    # Rules fill it. What they put there is never compared.
    dynamic: bool = False
    timeout_seconds: Annotated[int, Meta(ge=0, le=86400)] = 0

    @classmethod
    def of(cls, name: str, type: str, members: Iterable[str], *, interval: bool = False) -> Self:
        """A plain set."""
        return cls(name, type, tuple((str(member), "") for member in members), interval)

    @classmethod
    def of_prefixes(cls, name: str, version: Version, prefixes: Iterable[Cidr]) -> Self:
        """An interval set of those prefixes that are of this version."""
        members = (p if p.host_bits else p.ip for p in merged(prefixes) if p.version == version)
        return cls.of(name, f"ipv{version}_addr", members, interval=True)


class PrefixSets(Value, frozen=True, order=True):
    """The traffic between any of the local prefixes and any of the peer's. All are of one family."""

    local: tuple[Cidr, ...]
    peer: tuple[Cidr, ...]


class RateLimit(Value, frozen=True, tag=True):
    """Up to one second of traffic and `extra_burst` bytes more can pass at once."""

    name: Name
    bytes_per_second: Annotated[int, Meta(ge=1, le=MAX_BYTES_PER_SECOND)]
    extra_burst: Annotated[int, Meta(ge=0, le=MAX_BURST)] = 0


class PacketRateLimit(Value, frozen=True, tag=True):
    name: Name
    packets_per_second: Annotated[int, Meta(ge=1, le=MAX_PACKETS_PER_SECOND)]
    burst: Annotated[int, Meta(ge=1, le=MAX_BURST)]


class Counter(Value, frozen=True, tag=True):
    """An nftables counter. It keeps its count for as long as a table has its name."""

    name: Name


class CtHelper(Value, frozen=True, tag=True):
    name: Name
    helper: Word
    protocol: Literal["tcp", "udp"]


TableObject = RateLimit | PacketRateLimit | Counter | CtHelper


class TablePart(Value, frozen=True):
    """What stands or falls together: if the kernel refuses one part, the others are installed.

    Chains and sets of one name are merged, and a rule that is in its chain already is not repeated.
    """

    # For people, such as "egress limit of 192.0.2.1".
    label: str
    chains: tuple[FilterChain, ...] = ()
    sets: tuple[NamedSet, ...] = ()
    objects: tuple[TableObject, ...] = ()
    # What is left out if the kernel refuses it. Without that, a refusal fails the pass.
    resource: Resource | None = None

    def __str__(self) -> str:
        return self.label


class FeatureTable(Value, frozen=True):
    feature: FeatureName
    parts: tuple[TablePart, ...]
    # The feature's data is unknown. A table that is there stays as it is. A missing one gets these parts.
    provisional: bool = False
    # Of what its verdicts depend on, if its rules use REVISION.
    digest: Annotated[int, Meta(ge=0, lt=2**32)] | None = None
    # Its rules keep these from NAT. When one comes or goes, the connections that it contradicts are ended.
    untranslated: tuple[PrefixSets, ...] = ()
    # While it is provisional, a namespace of the stock agent's is left alone, with the rules that it has.
    holds_takeover: bool = False
    # While it is provisional, only a namespace that is being built gets its parts.
    only_if_new: bool = False
