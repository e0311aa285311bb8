"""Frozen values, and checked text that is safe in rules, paths and configs, and has one spelling."""

import functools
import re
import socket
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
import netaddr

Version = Literal[4, 6]
Uuid = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\Z")]
Text = Annotated[str, msgspec.Meta(max_length=1024)]
Word = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_.-]{1,32}\Z")]
HostDevice = Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,14}\Z")]
PortNumber = Annotated[int, msgspec.Meta(ge=1, le=65535)]
_MAC = re.compile(":".join(["[0-9a-f][0-9a-f]"] * 6))
_PREFIX_LENGTH = re.compile(r"[0-9]{1,3}")


class Value(msgspec.Struct, frozen=True, gc=False):
    """The base of all frozen values. They hold no cycles, so the collector need not visit them."""


class Tagged:
    """Stands for any `FeatureValue` in an annotation. Decoding picks the class by its tag, and checks it."""

    __slots__ = ()
    classes: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if Tagged.classes.setdefault(cls.__name__, cls).__module__ != cls.__module__:
            raise TypeError(f"two features have a value called {cls.__name__}")


class FeatureValue(Value, Tagged, frozen=True, tag=True):
    """The base of what a feature sends between the service and the dataplane. Its tag is its class name."""


class Label(str):
    """Whatever a tenant has typed, in a form that can be encoded. Show it, or check it before use."""

    __slots__ = ()

    def __new__(cls, text: str) -> Self:
        return str.__new__(cls, text[:1024].encode(errors="backslashreplace").decode())


class Secret(str):
    """A key. The `repr` of a value that holds one does not show it."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "'***'"


class IP(str):
    """An IPv4 or IPv6 address."""

    __slots__ = ()

    def __new__(cls, text: str) -> Self:
        try:
            if ":" in text:
                return cls.from_bytes(socket.inet_pton(socket.AF_INET6, text))
            # This takes only the one spelling that an IPv4 address has.
            socket.inet_pton(socket.AF_INET, text)
        except (OSError, ValueError):
            raise ValueError(f"{text[:60]!r} is not an IP address") from None
        return str.__new__(cls, text)

    @classmethod
    def from_bytes(cls, packed: bytes) -> Self:
        family = socket.AF_INET if len(packed) == 4 else socket.AF_INET6
        return str.__new__(cls, socket.inet_ntop(family, packed))

    @property
    def version(self) -> Version:
        return 6 if ":" in self else 4

    @property
    def packed(self) -> bytes:
        return socket.inet_pton(socket.AF_INET6 if ":" in self else socket.AF_INET, self)

    @property
    def number(self) -> int:
        return int.from_bytes(self.packed)

    @property
    def is_link_local_v6(self) -> bool:
        return self.startswith("fe80:")

    @property
    def is_multicast(self) -> bool:
        return self.packed[0] == 0xFF if self.version == 6 else self.packed[0] >> 4 == 0xE

    def with_length(self, length: int | None = None) -> "Cidr":
        """This address with a prefix length; by default, as a single host."""
        bits = 128 if ":" in self else 32
        if length is not None and not 0 <= length <= bits:
            raise ValueError(f"{length} is not a prefix length for {self}")
        return str.__new__(Cidr, f"{self}/{bits if length is None else length}")


class Cidr(str):
    """An address with a prefix length. Host bits are kept."""

    __slots__ = ()

    def __new__(cls, text: str) -> Self:
        address, slash, length = text.partition("/")
        if slash and not _PREFIX_LENGTH.fullmatch(length):
            raise ValueError(f"{text[:60]!r} is not a CIDR")
        return str.__new__(cls, IP(address).with_length(int(length) if slash else None))

    @property
    def version(self) -> Version:
        return 6 if ":" in self else 4

    @property
    def ip(self) -> IP:
        return str.__new__(IP, self.partition("/")[0])

    @property
    def length(self) -> int:
        return int(self.partition("/")[2])

    @property
    def host_bits(self) -> int:
        return (128 if ":" in self else 32) - self.length

    @property
    def network(self) -> "Cidr":
        packed, shift = self.ip.packed, self.host_bits
        first = int.from_bytes(packed) >> shift << shift
        return IP.from_bytes(first.to_bytes(len(packed))).with_length(self.length)

    @property
    def last(self) -> IP:
        packed = self.ip.packed
        return IP.from_bytes((int.from_bytes(packed) | (1 << self.host_bits) - 1).to_bytes(len(packed)))

    def covers(self, other: "Cidr") -> bool:
        return self.length <= other.length and self.holds(other.ip)

    def holds(self, address: IP) -> bool:
        return address.version == self.version and not (address.number ^ self.ip.number) >> self.host_bits


def merged(prefixes: Iterable[Cidr]) -> tuple[Cidr, ...]:
    """The networks, in order, without those that lie inside another. An nftables set would refuse those."""
    widest: list[Cidr] = []
    for prefix in sorted({p.network for p in prefixes}, key=lambda p: (p.version, p.ip.number, p.length)):
        if not widest or not widest[-1].covers(prefix):
            widest.append(prefix)
    return tuple(widest)


def nested(inner: Iterable[Cidr], outer: Iterable[Cidr]) -> Iterator[tuple[Cidr, Cidr]]:
    """Each pair of an inner prefix and an outer one that covers it, without comparing all pairs."""
    index: dict[tuple[Version, int], dict[int, Cidr]] = {}
    for prefix in outer:
        index.setdefault((prefix.version, prefix.host_bits), {})[prefix.ip.number >> prefix.host_bits] = (
            prefix
        )
    for prefix in inner:
        for (version, bits), known in index.items():
            may_cover = version == prefix.version and bits >= prefix.host_bits
            if may_cover and (wider := known.get(prefix.ip.number >> bits)):
                yield prefix, wider


@functools.lru_cache(4096)
def read_cidr(text: str) -> Cidr | None:
    """Neutron stores a tenant's own notation, which is any that netaddr reads: with a netmask, for one."""
    try:
        network = netaddr.IPNetwork(text)
    except (netaddr.AddrFormatError, ValueError, TypeError):
        return None
    return IP.from_bytes(network.ip.packed).with_length(network.prefixlen)


class Mac(str):
    """An Ethernet address."""

    __slots__ = ()

    def __new__(cls, text: str) -> Self:
        if _MAC.fullmatch(text):
            return str.__new__(cls, text)
        if not netaddr.valid_mac(text):
            raise ValueError(f"{text[:60]!r} is not a MAC address")
        return str.__new__(cls, netaddr.EUI(text, version=48).packed.hex(":"))

    @property
    def packed(self) -> bytes:
        return bytes.fromhex(self.replace(":", ""))

    @property
    def link_local(self) -> IP:
        """The EUI-64 address that the kernel derives from this MAC."""
        mac = self.packed
        return IP.from_bytes(b"\xfe\x80" + bytes(6) + bytes([mac[0] ^ 2]) + mac[1:3] + b"\xff\xfe" + mac[3:])


DEFAULT_ROUTE: dict[Version, Cidr] = {4: Cidr("0.0.0.0/0"), 6: Cidr("::/0")}


def decode_text(kind: type, value: Any) -> Any:
    """msgspec's `dec_hook` for the kinds of checked text, and for features' values."""
    if kind is Tagged:
        tag = value.get("type") if isinstance(value, dict) else None
        if not isinstance(tag, str) or tag not in Tagged.classes:
            raise TypeError(f"Invalid value {tag!a:.60}: no feature has such a type")
        return msgspec.convert(value, Tagged.classes[tag], dec_hook=decode_text)
    if not isinstance(value, str):
        raise TypeError(f"Expected `str`, got `{'null' if value is None else type(value).__name__}`")
    return kind(value)


def encode_text(value: object) -> str:
    """msgspec's `enc_hook` for the types above."""
    if not isinstance(value, str):
        raise TypeError(f"cannot encode {type(value).__name__}")
    return str(value)


class Resource(Value, frozen=True):
    # Such as "route" or "port forwarding".
    kind: str
    # Neutron's. A route has none, and goes by its destination and next hop.
    id: str
    # The id of the resource that has the status for it, such as a forwarding's floating IP.
    parent_id: str | None = None

    def left_out(self, reason: str) -> "LeftOut":
        return LeftOut(self.kind, self.id, reason, self.parent_id)


class LeftOut(Value, frozen=True):
    """A resource that a router does without. The rest works, and trying again would not help."""

    kind: str
    id: str
    reason: str
    parent_id: str | None = None

    def __str__(self) -> str:
        return f"{self.kind} {self.id}: {self.reason}"
