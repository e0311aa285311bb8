"""The sockets of one piece of netfilter work in a namespace, and their closing."""

import contextlib
import errno
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator

from pyroute2.netlink import NETLINK_NETFILTER

from l3agent.dataplane.linux.netlink import NetlinkSocket, attribute, attributes, text
from l3agent.dataplane.linux.netns import Entered
from l3agent.dataplane.nftables.library import Context
from l3agent.dataplane.nftables.table import is_ours
from l3agent.errors import DataplaneError
from l3agent.state.feature_table import hits_key
from l3agent.state.usage import Count
from l3agent.threads import WatchedThreads

# Each message starts with its family, a version and a resource id.
HEADER_SIZE = 4
_NFTABLES = 10 << 8
NEW_GENERATION = _NFTABLES | 15
_GET_TABLE, _GET_CHAIN, _GET_GENERATION = _NFTABLES | 1, _NFTABLES | 4, _NFTABLES | 16
_GET_RULE, _GET_OBJECT = _NFTABLES | 7, _NFTABLES | 19
_RULE_TABLE, _RULE_CHAIN, _RULE_EXPRESSIONS, _RULE_NOTES = 1, 2, 4, 7
_COUNTER_EXPRESSION, _EXPRESSION_DATA = attribute(1, b"counter\0"), 2
_OBJECT_TABLE, _OBJECT_NAME, _OBJECT_TYPE, _OBJECT_DATA = 1, 2, 3, 4
_COUNTER, _BYTES, _PACKETS = 1, 1, 2
INET, NETDEV = 1, 5
_TABLE_NAME, _TABLE_FLAGS = 1, 2
_CHAIN_TABLE, _CHAIN_NAME, _CHAIN_HOOK, _CHAIN_USE = 1, 3, 4, 6
GENERATION_ID, GENERATION_PROGRAM = 1, 3
# After a transaction the kernel frees its leftovers an RCU grace period later. Until then, closing any
# netfilter socket of that namespace blocks, and holds up the next transaction.
_GRACE_SECONDS = 0.08
_MAX_WAITING = 96
# So many rules take long enough to list that other routers would notice.
_MANY_RULES = 400


def _header(family: int) -> bytes:
    return bytes([family]).ljust(HEADER_SIZE, b"\0")


def _count(data: bytes) -> Count:
    values = attributes(data)
    return Count(int.from_bytes(values[_BYTES]), int.from_bytes(values[_PACKETS]))


class NetfilterSocket:
    """Questions to nftables and conntrack that need no libnftables."""

    def __init__(self, inside: Entered) -> None:
        try:
            self._socket = NetlinkSocket(inside, NETLINK_NETFILTER)
        except OSError as error:
            if error.errno != errno.EPROTONOSUPPORT:
                raise
            raise DataplaneError("the kernel lacks nftables", "load the nf_tables module") from None
        self.cookie, self.close = self._socket.cookie, self._socket.close

    def request(self, kind: int, family: int, body: bytes = b"") -> dict[int, bytes]:
        return attributes(self._socket.request(kind, _header(family) + body), HEADER_SIZE)

    def dump(self, kind: int, family: int, body: bytes = b"") -> Iterator[dict[int, bytes]]:
        """Read it to the end before the next request."""
        return (attributes(reply, HEADER_SIZE) for reply in self._socket.stream(kind, _header(family) + body))

    def generation(self) -> int:
        """Goes up by one with each transaction in this namespace, whoever makes it."""
        return int.from_bytes(self.request(_GET_GENERATION, 0)[GENERATION_ID])

    def tables(self, family: int) -> dict[str, int]:
        """The tables of a family with their flags, which not every libnftables lists."""
        return {text(t[_TABLE_NAME]): int.from_bytes(t[_TABLE_FLAGS]) for t in self.dump(_GET_TABLE, family)}

    def our_tables(self) -> dict[str, int]:
        return {name: flags for name, flags in self.tables(INET).items() if is_ours(name)}

    def has_iptables(self) -> bool:
        """Whether there is a table of the families that iptables-nft uses."""
        return any(list(self.dump(_GET_TABLE, family)) for family in (socket.AF_INET, socket.AF_INET6))

    def chain_names(self, family: int) -> list[bytes]:
        return [chain[_CHAIN_NAME] for chain in self.dump(_GET_CHAIN, family)]

    def tables_on(self, device: str) -> set[str]:
        """The netdev tables that have a chain on this device."""
        chains = self.dump(_GET_CHAIN, NETDEV)
        return {
            text(chain[_CHAIN_TABLE]) for chain in chains if device.encode() in chain.get(_CHAIN_HOOK, b"")
        }

    def rule_count(self, table: str) -> int:
        """About how many rules an `inet` table has. Each jump counts twice."""
        chains = self.dump(_GET_CHAIN, INET)
        return sum(
            int.from_bytes(chain[_CHAIN_USE]) for chain in chains if text(chain[_CHAIN_TABLE]) == table
        )

    def counters(self) -> dict[str, Count]:
        """The counters of our tables, by name."""
        found = {}
        for item in self.dump(_GET_OBJECT, INET):
            if int.from_bytes(item[_OBJECT_TYPE]) == _COUNTER and is_ours(text(item[_OBJECT_TABLE])):
                found[text(item[_OBJECT_NAME])] = _count(item[_OBJECT_DATA])
        return found

    def rule_hits(self) -> dict[str, Count]:
        """The counts of our tables' `counted` rules. libnftables would hold up others while it lists them."""
        found = {}
        for rule in self.dump(_GET_RULE, INET):
            # The last one: an address that the rule matches could spell the word too.
            _, counts, rest = rule.get(_RULE_EXPRESSIONS, b"").rpartition(_COUNTER_EXPRESSION)
            if counts and _RULE_NOTES in rule and is_ours(text(rule[_RULE_TABLE])):
                # A comment follows its type and its length.
                key = hits_key(text(rule[_RULE_CHAIN]), text(rule[_RULE_NOTES][2:]))
                found[key] = _count(attributes(rest)[_EXPRESSION_DATA])
        return found


class Session:
    def __init__(self, inside: Entered) -> None:
        self.inside = inside
        # First, because libnftables ends the process if it cannot open its own socket.
        self.socket = NetfilterSocket(inside)
        self.wrote = False
        self._context: Context | None = None

    @property
    def nft(self) -> Context:
        self.inside.verify()
        if self._context is None:
            self._context = Context()
        return self._context

    def has_many_rules(self, table: str) -> bool:
        """Whether a table of ours is to be listed in a process of its own."""
        return self.socket.rule_count(table) > _MANY_RULES

    def apply(self, commands: str) -> None:
        self.wrote = True
        self.nft.apply(commands)

    def close(self) -> None:
        if self._context:
            self._context.close()
        self.socket.close()


class Sessions:
    """Opens sessions, and closes them once that cannot block. Make it in the host's namespace."""

    def __init__(self, threads: WatchedThreads) -> None:
        self._waiting: queue.Queue[tuple[float, Callable[[], None]] | None] = queue.Queue(_MAX_WAITING)
        self._busy_until: dict[str, float] = {}
        self._closing = threading.Event()
        self._thread = threads.start("The closer of netfilter sockets", self._close_when_due)

    @contextlib.contextmanager
    def open(self, inside: Entered) -> Iterator[Session]:
        session, name = Session(inside), inside.name
        try:
            yield session
        finally:
            now = time.monotonic()
            if session.wrote:
                self._busy_until[name] = now + _GRACE_SECONDS
            due = self._busy_until.get(name, now)
            if due > now and not self._closing.is_set():
                self._waiting.put((due, session.close))
            else:
                session.close()

    def forget(self, name: str) -> None:
        self._busy_until.pop(name, None)

    def _close_when_due(self) -> None:
        while item := self._waiting.get():
            due, close = item
            self._closing.wait(due - time.monotonic())
            close()

    def close(self) -> None:
        if not self._closing.is_set():
            self._closing.set()
            self._waiting.put(None)
            self._thread.join()
