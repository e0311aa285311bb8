"""A conversation with one charon."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import vici
from vici.exception import CommandException, DeserializationException, SessionException

from l3agent import unix_sockets
from l3agent.dataplane.ipsec.connections import Connection
from l3agent.errors import DataplaneError

PATIENCE = 5
_AT_ONCE = {"timeout": "-1"}
_GOING = (b"DELETING", b"DELETED", b"DESTROYING")


class Refused(DataplaneError):
    """charon does not take a connection."""


class ChildSa(NamedTuple):
    name: str
    number: str
    is_installed: bool


class IkeSa(NamedTuple):
    name: str
    number: str
    # It is negotiating, and may yet get more children.
    is_busy: bool
    is_half_open: bool
    children: list[ChildSa]


def _ike_sa(name: str, sa: dict[str, Any]) -> IkeSa:
    children = [
        ChildSa(
            child["name"].decode(),
            child["uniqueid"].decode(),
            child["state"] in (b"INSTALLED", b"REKEYING", b"REKEYED"),
        )
        for child in sa["child-sas"].values()
        if child["state"] not in _GOING
    ]
    is_half_open = sa["state"] in (b"CREATED", b"CONNECTING")
    is_busy = is_half_open or "tasks-active" in sa or "tasks-queued" in sa
    return IkeSa(name, sa["uniqueid"].decode(), is_busy, is_half_open, children)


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

    def algorithms(self) -> set[str]:
        return {name for kind in self._session.get_algorithms().values() for name in kind}

    def load_key(self, connection: Connection) -> None:
        try:
            self._session.load_shared(connection.key())
        except CommandException:
            # Its words might repeat the key.
            raise Refused("strongSwan refuses its key or ids") from None

    def load(self, connection: Connection) -> None:
        try:
            self._session.load_conn(connection.config())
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
def talking_to(path: str) -> Iterator[Charon]:
    try:
        with unix_sockets.connect(path, PATIENCE) as connection:
            yield Charon(vici.Session(connection))
    except (OSError, CommandException, DeserializationException, SessionException) as error:
        raise DataplaneError(f"charon does not answer ({error})") from None
