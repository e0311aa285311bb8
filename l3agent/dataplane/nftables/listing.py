"""Reads our tables back from the kernel."""

import dataclasses
import hashlib
import re
from typing import Any

import msgspec

from l3agent.dataplane.linux import netns
from l3agent.dataplane.nftables.session import Session, Sessions
from l3agent.dataplane.nftables.table import (
    COUNTER,
    DYNAMIC_SIZE,
    Chain,
    Elements,
    Object,
    Set,
    Table,
    helper_object,
    limit_object,
    packet_limit_object,
)

Json = dict[str, Any]

_UNITS = {"bytes": 1, "kbytes": 1 << 10, "mbytes": 1 << 20}
_PLACE = ("family", "table", "handle", "name", "chain", "count")
# Names and keys that others wrote are put into our commands only if they are as plain as our own.
_PLAIN_NAME = re.compile(r"[a-z][a-z0-9]*_[\w.-]+|forward|input|output|arrival|departure|untracked", re.ASCII)
_PLAIN_KEY = re.compile(r'[0-9a-f.:/ -]+|"[\w-]+"', re.ASCII)
_MAX_SKELETONS = 256
_OTHER = "(not ours)"
_ADDRESS_SET = Set("set", "type ipv4_addr;")


@dataclasses.dataclass(slots=True)
class Listing:
    """Declarations are as libnftables words them; `table` has the objects and elements."""

    hooks: dict[str, Json] = dataclasses.field(default_factory=dict)
    # By chain, a digest of its rules. A listing may be kept, and the rules take kilobytes each.
    rules: dict[str, bytes] = dataclasses.field(default_factory=dict)
    sets: dict[str, Json] = dataclasses.field(default_factory=dict)
    table: Table = dataclasses.field(default_factory=Table)


def _text(value: Any) -> str:
    match value:
        case str() | int():
            return str(value)
        case {"concat": parts}:
            return " . ".join(map(_text, parts))
        case {"range": [first, last]}:
            return f"{first}-{last}"
        case {"prefix": {"addr": address, "len": length}}:
            return f"{address}/{length}"
    return _OTHER


def _elements(declaration: Json, listed: list[Any]) -> Elements:
    if declaration.get("size") == DYNAMIC_SIZE or "timeout" in declaration:
        return {}
    if "map" not in declaration:
        quote = '"' if declaration["type"] == "ifname" else ""
        return {f"{quote}{_text(key)}{quote}": "" for key in listed}
    quote = '"' if declaration["map"] in ("limit", "counter") else ""
    return {_text(key): f"{quote}{_text(value)}{quote}" for key, value in listed}


def _object(kind: str, body: Json) -> Object:
    if kind == "counter":
        return COUNTER
    if kind == "ct helper":
        protocol = {6: "tcp", 17: "udp"}.get(body["protocol"]) or body["protocol"]
        return helper_object(body["type"], protocol)
    if kind == "limit" and body.get("inv") and body["per"] == "second" and body.get("rate_unit") in _UNITS:
        burst = body.get("burst", 0) * _UNITS[body.get("burst_unit", "bytes")]
        return limit_object(body["rate"] * _UNITS[body["rate_unit"]], burst)
    if kind == "limit" and body.get("inv") and body["per"] == "second" and "rate_unit" not in body:
        return packet_limit_object(body["rate"], body.get("burst", 0))
    return Object(kind, _OTHER)


def own_count(statement: Any) -> int | None:
    """The packets of a statement that is a counter without a name."""
    match statement:
        case {"counter": {"packets": int(packets)}}:
            return packets
    return None


def _parse(table_name: str, document: bytes) -> Listing:
    listing = Listing(table=Table(table_name))
    table = listing.table
    for entry in msgspec.json.decode(document.decode(errors="replace"))["nftables"]:
        ((kind, listed),) = entry.items()
        if kind in ("metainfo", "table"):
            continue
        name = listed.get("name", "")
        body = {key: value for key, value in listed.items() if key not in _PLACE}
        if kind == "rule":
            # What a rule has counted is no part of it.
            body["expr"] = [each if own_count(each) is None else "counter" for each in body["expr"]]
            earlier = listing.rules.get(listed["chain"], b"")
            listing.rules[listed["chain"]] = hashlib.sha256(earlier + msgspec.json.encode(body)).digest()
            continue
        if kind == "chain":
            listing.hooks[name] = body
        elif kind in ("set", "map"):
            table.elements[name] = _elements(body, body.pop("elem", []))
            listing.sets[name] = body
        elif kind in ("limit", "counter", "ct helper"):
            table.objects[name] = _object(kind, body)
        else:
            table.damage.append(f"has a foreign {kind} {name!r}")
            continue
        if not _PLAIN_NAME.fullmatch(name):
            table.damage.append(f"has a foreign {kind} {name!r}")
    return listing


def is_plain(key: str) -> bool:
    return _PLAIN_KEY.fullmatch(key) is not None


def read_all(session: Session, *, large: bool = False) -> dict[str, Listing]:
    """`large` says that the tables have many elements."""
    found = {}
    for name, flags in session.socket.our_tables().items():
        if flags:
            # Some releases of libnftables crash when they put a table's flags into JSON.
            damage = "is dormant" if flags & 1 else f"has the flags {flags:#x}"
            found[name] = Listing(table=Table(name, damage=[damage]))
        else:
            found[name] = _read(session, name, large=large)
    return found


def _read(session: Session, name: str, *, large: bool = False) -> Listing:
    return _parse(name, session.nft.list(f"table inet {name}", large=large or session.has_many_rules(name)))


class Translator:
    """libnftables lists a rule differently from how it was written, and from release to release.

    So each skeleton is loaded once into a namespace of no other use, to see how it is listed.
    """

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        # By the skeleton's digest.
        self._listings: dict[bytes, Listing] = {}

    def _listing_of(self, name: str, skeleton: str) -> Listing:
        key = hashlib.sha256(skeleton.encode()).digest()
        if (found := self._listings.get(key)) is None:
            if len(self._listings) >= _MAX_SKELETONS:
                self._listings.clear()
            with netns.scratch() as inside, self._sessions.open(inside) as session:
                session.apply(skeleton)
                found = self._listings[key] = _read(session, name)
        return found

    def put_in_terms_of(self, want: Table, listing: Listing) -> None:
        """Complete the listing's table, with the text of `want` wherever the two agree."""
        right = self._listing_of(want.name, want.skeleton())
        have = listing.table
        for name, hook in listing.hooks.items():
            same_hook = hook == right.hooks.get(name)
            same_rules = same_hook and listing.rules.get(name) == right.rules.get(name)
            have.chains[name] = Chain(
                want.chains[name].hook if same_hook else _OTHER,
                want.chains[name].rules if same_rules else (_OTHER,),
            )
        for name, declaration in listing.sets.items():
            kind = "map" if "map" in declaration else "set"
            if name in right.sets and declaration == right.sets[name]:
                have.sets[name] = want.sets[name]
            else:
                have.sets[name] = _ADDRESS_SET if declaration == {"type": "ipv4_addr"} else Set(kind, _OTHER)
