"""Listens to one charon: for the SAs that come and go, and in its log for why a negotiation fails."""

import contextlib
import math
import re
import socket
import time
from collections.abc import Callable

from vici.protocol import Message, Packet, Transport

from l3agent import unix_sockets
from l3agent.dataplane.event_loop import EventLoop
from l3agent.dataplane.linux.descriptors import high_socket
from l3agent.features.vpn.charon import TIMEOUT, limit_waiting
from l3agent.features.vpn.state import Cause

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


class CharonEvents:
    """Calls `changed`, on the loop, when an SA has changed or a failure has a new cause."""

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
            is_news |= packet.event_type != b"log" or self._note(Message.deserialize(packet.payload))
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
        """Only the loop may call this."""
        if self.is_open:
            self.is_open = False
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
