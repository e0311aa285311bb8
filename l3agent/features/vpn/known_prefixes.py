"""The last that this host has learnt of each router's VPN prefixes. It outlasts a reboot, and has no key."""

import itertools
import logging
import threading
from collections.abc import Iterable, MutableMapping
from typing import Literal

import msgspec
from msgspec.structs import replace

from l3agent.errors import MalformedInput
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.parsing import parse
from l3agent.model.router import Router
from l3agent.model.values import Cidr, Text, Value, encode_text, merged, read_cidr
from l3agent.state.feature_table import PrefixSets

LOG = logging.getLogger(__name__)


KEY = "_vpn_prefixes"


class VpnPrefixes(Value, frozen=True):
    """The two sides of a VPN connection, in the tenant's notation. In saved routers 1, each is one text."""

    local: Text | tuple[Text, ...]
    peer: Text | tuple[Text, ...]


def listed_for(router: Router) -> tuple[VpnPrefixes, ...] | None:
    """The prefixes that came with the router.

    Only the plugin and snapshots have them, and None says nothing.
    """
    return router.feature_fields.get(KEY)


def _read(texts: str | Iterable[str]) -> list[Cidr]:
    return list(filter(None, map(read_cidr, [texts] if isinstance(texts, str) else texts)))


class Guarded(Value, frozen=True):
    """What must not leave a router in the clear."""

    connections: tuple[VpnPrefixes, ...] = ()
    # The server has told of a change, and has not said what it is. There may be more prefixes than these.
    is_outdated: bool = False

    @classmethod
    def of(cls, connections: Iterable[VpnPrefixes]) -> "Guarded":
        """In one form, whichever source they come from."""
        return cls(
            tuple(VpnPrefixes(sets.local, sets.peer) for sets in cls(tuple(connections)).prefix_sets())
        )

    def prefix_sets(self) -> list[PrefixSets]:
        """One for each family, and for all the connections that have the same local prefixes."""
        peers: dict[tuple[Cidr, ...], list[Cidr]] = {}
        for connection in self.connections:
            local, peer = merged(_read(connection.local)), _read(connection.peer)
            for version in {prefix.version for prefix in local} & {prefix.version for prefix in peer}:
                own = tuple(prefix for prefix in local if prefix.version == version)
                peers.setdefault(own, []).extend(prefix for prefix in peer if prefix.version == version)
        return sorted(PrefixSets(local, merged(peer)) for local, peer in peers.items())


class _Record(Value, frozen=True):
    format: Literal[1]
    guarded: Guarded


class KnownPrefixes:
    """Any thread may use it. Until `load` is called, it keeps nothing on disk."""

    def __init__(self) -> None:
        self._lock, self._ticks = threading.Lock(), itertools.count(1)
        self._records: MutableMapping[str, str] = {}
        self._known: dict[str, Guarded] = {}
        # By router: when a message last named it, and its namespaces on this host.
        self._named_at: dict[str, int] = {}
        self._holders: dict[str, set[NamespaceId]] = {}

    def load(self, records: MutableMapping[str, str]) -> None:
        self._records = records
        for router_id in list(records):
            try:
                raw = msgspec.json.decode(records.get(router_id, ""))
                self._known[router_id] = parse(raw, _Record, "its record").guarded
            except (MalformedInput, msgspec.DecodeError, RecursionError) as error:
                LOG.warning("Ignored the saved VPN prefixes of router %s: %s", router_id, error)

    def _store(self, router_id: str, guarded: Guarded) -> None:
        if self._known.get(router_id) != guarded:
            self._known[router_id] = guarded
            self._records[router_id] = msgspec.json.encode(_Record(1, guarded), enc_hook=encode_text).decode()

    def now(self) -> int:
        """A number that orders the beginnings of fetches and the messages."""
        return next(self._ticks)

    def get(self, router_id: str) -> Guarded | None:
        return self._known.get(router_id)

    def learn(self, router_id: str, guarded: Guarded, asked_at: int) -> None:
        """Take in an answer, unless a message has outdated it. The fetch that follows that will."""
        with self._lock:
            if asked_at > self._named_at.get(router_id, 0):
                self._store(router_id, guarded)

    def outdate(self, router_id: str) -> None:
        """The server says that the router's VPN has changed."""
        with self._lock:
            self._named_at[router_id] = self.now()
            self._store(router_id, replace(self._known.get(router_id, Guarded()), is_outdated=True))

    def hear(self, router_id: str, guarded: Guarded) -> None:
        """Another agent says what the router has now. Most such routers are not on this host."""
        with self._lock:
            if router_id in self._holders or router_id in self._known:
                self._named_at[router_id] = self.now()
                self._store(router_id, guarded)

    def hold(self, name: NamespaceId) -> None:
        with self._lock:
            self._holders.setdefault(name.owner_id, set()).add(name)

    def release(self, name: NamespaceId) -> None:
        """Forget a router with its last namespace: nobody would tell this host of its changes."""
        with self._lock:
            self._holders.get(name.owner_id, set()).discard(name)
            self._forget_unless_held(name.owner_id)

    def forget_strays(self) -> None:
        with self._lock:
            for router_id in list(self._records):
                self._forget_unless_held(router_id)

    def _forget_unless_held(self, router_id: str) -> None:
        if not self._holders.get(router_id):
            for by_router in (self._holders, self._named_at, self._known, self._records):
                by_router.pop(router_id, None)
