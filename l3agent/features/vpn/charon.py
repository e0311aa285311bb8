"""Talks to one charon on its VICI socket, and listens for its SAs and for why a negotiation fails."""

import contextlib
import math
import re
import socket
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import vici
import vici.protocol
from vici.exception import CommandException, DeserializationException, SessionException
from vici.protocol import Packet, Transport

from l3agent import unix_sockets
from l3agent.dataplane.event_loop import EventLoop
from l3agent.dataplane.linux.netns import high_socket
from l3agent.errors import DataplaneError
from l3agent.features.vpn.connections import Key, Message
from l3agent.features.vpn.state import Cause
from l3agent.model.values import Cidr, read_cidr

TIMEOUT = 5
_AT_ONCE = {"timeout": "-1"}
_GOING = (b"DELETING", b"DELETED", b"DESTROYING")
REASONS: dict[Cause, str] = {
    "authentication": "authentication failed: the two ends have different keys or ids",
    "proposal": "no proposal was chosen: the two ends' policies have different algorithms",
    "prefixes": "the traffic selectors were refused: the two ends have different prefixes",
    "aggressive_mode": "the peer began in aggressive mode, which strongSwan's settings do not allow",
    "kernel": "the kernel refused the SA: it may lack ESP, AH or an algorithm",
    "no_answer": "the peer does not answer",
    "negotiating": "it is being negotiated",
    "waiting": "it waits for the peer to begin",
}
# charon has no event for a failure. These only explain a status, and never decide one.
_LOG_LINES: dict[Cause, str] = {
    "authentication": r"received AUTHENTICATION_FAILED|tried \d+ shared keys? for|no shared key found"
    r"|invalid \w+ payload length, decryption failed|no (matching )?peer config found|constraint check failed"
    r"|IDir '|calculated HASH does not match",
    "proposal": r"received NO_PROPOSAL_CHOSEN|received proposals unacceptable|no proposal found"
    r"|no (acceptable|matching) proposal",
    "prefixes": r"received (TS_UNACCEPTABLE|INVALID_ID_INFORMATION)|traffic selectors .* unacceptable"
    r"|no acceptable traffic selectors|no matching CHILD_SA config found",
    "aggressive_mode": r"Aggressive Mode PSK disabled",
    "kernel": r"unable to install .*IPsec SA|allocating SPI failed|unable to allocate SPI",
    "no_answer": r"(sending )?retransmit \d+ of request|giving up after|DPD check timed out",
}
_FAILURES = {cause: re.compile(pattern) for cause, pattern in _LOG_LINES.items()}
_SENDER = re.compile(r"received packet: from ([0-9a-f.:]+)\[")
# A peer that has sent something within so many seconds is not silent: it may be unable to read us.
_HEARD_LATELY = 10


def limit_waiting(connection: socket.socket, seconds: int) -> None:
    """Set the timeouts in the kernel, as the vici library clears Python's in the middle of a message."""
    connection.setblocking(True)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))


@contextlib.contextmanager
def vici_session(path: str, timeout: int = TIMEOUT) -> Iterator[Any]:
    try:
        with unix_sockets.connect(path, timeout) as connection:
            limit_waiting(connection, timeout)
            yield vici.Session(connection)
    except (OSError, CommandException, DeserializationException, SessionException) as error:
        raise DataplaneError(f"charon does not answer ({error})") from None


class Refused(DataplaneError):
    """charon does not take a connection."""


class ChildSa(NamedTuple):
    name: str
    number: str
    is_installed: bool
    # Such as "esp" and "tunnel".
    protocol: str
    mode: str
    algorithms: frozenset[str]
    # Without selectors that have a protocol or a port, or are no prefix.
    local: tuple[Cidr, ...]
    remote: tuple[Cidr, ...]
    age: int
    bytes_in: int
    bytes_out: int


class IkeSa(NamedTuple):
    name: str
    number: str
    # It is negotiating, and may yet get more children.
    is_busy: bool
    is_half_open: bool
    version: int
    hosts: tuple[str, str]
    algorithms: frozenset[str]
    age: int
    children: list[ChildSa]


def _algorithms(sa: dict[str, Any]) -> frozenset[str]:
    """An SA's algorithms, in the form of `Proposal.algorithms`."""
    cipher = b"-".join(sa[key] for key in ("encr-alg", "encr-keysize") if key in sa)
    names = (cipher, *(sa.get(key) for key in ("integ-alg", "prf-alg", "dh-group")))
    return frozenset(name.decode() for name in names if name)


def _prefixes(selectors: list[bytes]) -> tuple[Cidr, ...]:
    return tuple(filter(None, (read_cidr(selector.decode()) for selector in selectors)))


def _child_sa(sa: dict[str, Any]) -> ChildSa:
    return ChildSa(
        sa["name"].decode(),
        sa["uniqueid"].decode(),
        sa["state"] in (b"INSTALLED", b"REKEYING", b"REKEYED"),
        sa.get("protocol", b"").decode().lower(),
        sa["mode"].decode().lower(),
        _algorithms(sa),
        _prefixes(sa["local-ts"]),
        _prefixes(sa["remote-ts"]),
        *(int(sa.get(key, 0)) for key in ("install-time", "bytes-in", "bytes-out")),
    )


def _ike_sa(name: str, sa: dict[str, Any]) -> IkeSa:
    is_half_open = sa["state"] in (b"CREATED", b"CONNECTING")
    return IkeSa(
        name,
        sa["uniqueid"].decode(),
        is_half_open or "tasks-active" in sa or "tasks-queued" in sa,
        is_half_open,
        int(sa["version"]),
        (sa["local-host"].decode(), sa["remote-host"].decode()),
        _algorithms(sa),
        int(sa.get("established", 0)),
        [_child_sa(child) for child in sa["child-sas"].values() if child["state"] not in _GOING],
    )


class Charon:
    def __init__(self, session: Any) -> None:
        self._session = session

    def loaded(self) -> dict[str, set[str]]:
        """The names of its connections, also of starter's, each with those of its children."""
        return {
            name: set(found["children"])
            for each in self._session.list_conns()
            for name, found in each.items()
        }

    def key_names(self) -> set[str]:
        return {name.decode() for name in self._session.get_shared()["keys"]}

    def sas(self) -> list[IkeSa]:
        listed = (item for each in self._session.list_sas() for item in each.items())
        return [_ike_sa(name, sa) for name, sa in listed if sa["state"] not in _GOING]

    def encrypts_in_userspace(self) -> bool:
        return b"kernel-libipsec" in self._session.stats()["plugins"]

    def reload_settings(self) -> None:
        self._session.reload_settings()

    def load_key(self, key: Key) -> None:
        try:
            self._session.load_shared(key.message())
        except CommandException:
            # Its words might repeat the key.
            raise Refused("strongSwan refuses its key or ids") from None

    def load(self, config: Message) -> None:
        try:
            self._session.load_conn(config)
        except CommandException as error:
            raise Refused(f"strongSwan refuses it: {error}"[:300]) from None

    def unload(self, name: str) -> None:
        """Unload a connection, and leave its SAs."""
        self._session.unload_conn({"name": name})

    def unload_key(self, name: str) -> None:
        self._session.unload_shared({"id": name})

    def _order(self, command: str, message: dict[str, str]) -> None:
        """Send a command without waiting for the peer. The SA that it names may have gone."""
        with contextlib.suppress(CommandException):
            self._session.request(command, message | _AT_ONCE)

    def initiate(self, connection: str, child: str) -> None:
        self._order("initiate", {"ike": connection, "child": child})

    def terminate(self, sa: IkeSa | ChildSa) -> None:
        selection = (
            {"ike-id": sa.number, "force": "yes"} if isinstance(sa, IkeSa) else {"child-id": sa.number}
        )
        self._order("terminate", selection)


@contextlib.contextmanager
def talking_to(path: str, timeout: int = TIMEOUT) -> Iterator[Charon]:
    with vici_session(path, timeout) as session:
        yield Charon(session)


class CharonEvents:
    """Hears of a charon's SAs and failed negotiations, and calls `changed` on the loop for news."""

    def __init__(self, loop: EventLoop, path: str, changed: Callable[[], None]) -> None:
        self._loop, self._changed, self._buffer = loop, changed, b""
        # The address of each connection's peer, by the connection's name.
        self.peers: dict[str, str] = {}
        # The last failure, by the name of its connection.
        self.failures: dict[str, Cause] = {}
        # By charon's thread, the sender of the packet that it works on. By peer, when it last sent one.
        self._senders: dict[bytes, str] = {}
        self._heard_at: dict[str, float] = {}
        with contextlib.ExitStack() as on_failure:
            events = on_failure.enter_context(high_socket(socket.AF_UNIX, socket.SOCK_STREAM))
            limit_waiting(events, TIMEOUT)
            with unix_sockets.address(path) as address:
                events.connect(address)
            transport = Transport(events)
            for event in ("child-updown", "child-rekey", "ike-rekey", "log"):
                transport.send(Packet.register_event(event))
                while Packet.parse(transport.receive()).response_type == Packet.EVENT:
                    pass
            on_failure.pop_all()
        self._socket = events
        self.is_open = True
        loop.add_reader(events.fileno(), self._read)

    def _read(self) -> None:
        heard = b""
        with contextlib.suppress(ConnectionError):
            heard = self._socket.recv(1 << 16)
        if not heard:
            self.close()
        data, start, is_news = self._buffer + heard, 0, not heard
        while len(data) >= (end := start + 4 + int.from_bytes(data[start : start + 4])):
            packet, start = Packet.parse(data[start + 4 : end]), end
            is_news |= packet.event_type != b"log" or self._note(
                vici.protocol.Message.deserialize(packet.payload)
            )
        self._buffer = data[start:]
        if is_news:
            self._changed()

    def _note(self, line: dict[str, bytes]) -> bool:
        """Take in a line of the log. Returns whether it changes what is known."""
        text, now = line["msg"].decode(errors="replace"), time.monotonic()
        if sender := _SENDER.match(text):
            self._senders[line["thread"]] = sender[1]
            if sender[1] in self.peers.values():
                self._heard_at[sender[1]] = now
        if not (cause := next((cause for cause, pattern in _FAILURES.items() if pattern.match(text)), None)):
            return False
        name = line.get("ikesa-name", b"").decode(errors="replace")
        # A responder that has failed before it chose a connection knows only the address.
        peer = self.peers.get(name) or (None if cause == "no_answer" else self._senders.get(line["thread"]))
        names = [name] if name in self.peers else [n for n, address in self.peers.items() if address == peer]
        if cause == "no_answer" and now - self._heard_at.get(peer or "", -math.inf) < _HEARD_LATELY:
            names = [name for name in names if name not in self.failures]
        is_news = any(self.failures.get(name) != cause for name in names)
        self.failures.update(dict.fromkeys(names, cause))
        return is_news

    def close(self) -> None:
        """Stop listening. Only the loop may call this."""
        if self.is_open:
            self.is_open = False
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
