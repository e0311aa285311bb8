"""A conversation with one charon, on its VICI socket."""

import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import vici
from vici.exception import CommandException, DeserializationException, SessionException

from l3agent import unix_sockets
from l3agent.errors import DataplaneError
from l3agent.features.vpn.connections import Key, Message
from l3agent.model.values import Cidr, read_cidr

TIMEOUT = 5
_AT_ONCE = {"timeout": "-1"}
_GOING = (b"DELETING", b"DELETED", b"DESTROYING")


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
    """In the form of `Proposal.algorithms`."""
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
        """Its SAs stay."""
        self._session.unload_conn({"name": name})

    def unload_key(self, name: str) -> None:
        self._session.unload_shared({"id": name})

    def _order(self, command: str, message: dict[str, str]) -> None:
        """It does not wait for the peer. The SA that it names may have gone by itself."""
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
