"""The integration bridge's rows in OVSDB. A batch of ports is one transaction."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from ovs import stream
from ovsdbapp.backend.ovs_idl import command, connection, idlutils
from ovsdbapp.schema.open_vswitch import impl_idl

from l3agent.dataplane.settings import OvsSettings
from l3agent.errors import DataplaneError, one_line

_DEAD_VLAN = 4095
# Only what is read: the statistics of thousands of ports would arrive every few seconds.
_COLUMNS = {
    "Open_vSwitch": ["bridges", "cur_cfg", "next_cfg"],
    "Bridge": ["name", "ports"],
    "Port": ["name", "interfaces", "tag", "trunks", "vlan_mode"],
    "Interface": ["name", "type", "external_ids", "error"],
}


class Row(NamedTuple):
    name: str
    type: str
    external_ids: dict[str, str]
    error: str = ""


class _Edit(command.BaseCommand):
    def __init__(self, api: Any, edit: Callable[[Any], None]) -> None:
        super().__init__(api)
        self._edit = edit

    def run_idl(self, txn: Any) -> None:
        self._edit(txn)


class _UnawaitedTransaction(impl_idl.OvsVsctlTransaction):
    def do_post_commit(self, txn: Any) -> None:
        pass


def _connect(settings: OvsSettings) -> Any:
    if settings.connection.startswith("ssl:"):
        stream.Stream.ssl_set_private_key_file(settings.ssl_key_file)
        stream.Stream.ssl_set_certificate_file(settings.ssl_cert_file)
        stream.Stream.ssl_set_ca_cert_file(settings.ssl_ca_cert_file)
    # Its failure is reported below, with the remedy.
    logging.getLogger(idlutils.__name__).disabled = True
    try:
        helper = idlutils.get_schema_helper(settings.connection, "Open_vSwitch")
        for table, columns in _COLUMNS.items():
            helper.register_columns(table, columns)
        link = connection.Connection(connection.OvsdbIdl(settings.connection, helper), settings.timeout)
        # ovsdbapp keeps the connection on the class.
        return type("Api", (impl_idl.OvsdbIdl,), {"_ovsdb_connection": None})(link)
    except Exception as error:
        raise DataplaneError(
            f"OVSDB at {settings.connection} does not answer: start Open vSwitch, or correct "
            "[OVS] ovsdb_connection (the stock default needs `ovs-vsctl set-manager ptcp:6640:127.0.0.1`)"
        ) from error


class Bridge:
    """Make it in the host's namespace: its thread reconnects from there."""

    def __init__(self, settings: OvsSettings) -> None:
        self._name = settings.bridge
        self._api = _connect(settings)
        self._lock = self._api.ovsdb_connection.lock
        self._foreign: tuple[int, frozenset[Any]] | None = None

    def _find(self, table: str, name: str) -> Any:
        return idlutils.row_by_value(self._api.idl, table, "name", name, None)

    def _bridge(self) -> Any:
        bridge = self._find("Bridge", self._name)
        if bridge is None:
            raise DataplaneError(
                f"Open vSwitch has no bridge {self._name}: "
                "start the L2 agent, or correct [OVS] integration_bridge"
            )
        return bridge

    def _foreign_port_ids(self) -> frozenset[Any]:
        """Listing a bridge's ports takes time in proportion to them, and ours has by far the most."""
        version = self._api.idl.change_seqno
        if self._foreign is None or self._foreign[0] != version:
            own = self._bridge().uuid
            others = (bridge for bridge in self._api.tables["Bridge"].rows.values() if bridge.uuid != own)
            self._foreign = version, frozenset(port.uuid for bridge in others for port in bridge.ports)
        return self._foreign[1]

    def check(self) -> None:
        with self._lock:
            self._bridge()

    def row(self, name: str) -> Row | None:
        with self._lock:
            interface = self._find("Interface", name)
            if interface is None:
                return None
            return Row(name, interface.type, interface.external_ids, "".join(interface.error))

    def is_elsewhere(self, name: str) -> bool:
        """Whether a port of this name is on another bridge."""
        with self._lock:
            port = self._find("Port", name)
            return port is not None and port.uuid in self._foreign_port_ids()

    def is_on_dead_vlan(self, name: str) -> bool:
        with self._lock:
            port = self._find("Port", name)
            return port is not None and port.tag == [_DEAD_VLAN]

    def rows(self) -> list[Row]:
        with self._lock:
            interfaces = (interface for port in self._bridge().ports for interface in port.interfaces)
            return [Row(row.name, row.type, row.external_ids) for row in interfaces]

    def _commit(self, edit: Callable[[Any], None], *, wait: bool) -> None:
        """With `wait`, it returns only when ovs-vswitchd has acted."""
        kind = impl_idl.OvsVsctlTransaction if wait else _UnawaitedTransaction
        try:
            with kind(
                self._api, self._api.ovsdb_connection, check_error=True, log_errors=False
            ) as transaction:
                transaction.add(_Edit(self._api, edit))
        except DataplaneError:
            raise
        except Exception as error:
            raise DataplaneError(f"OVSDB refused or did not answer: {one_line(error)[:200]}") from error

    def remove(self, names: list[str]) -> None:
        def edit(_: Any) -> None:
            for name in names:
                if port := self._find("Port", name):
                    for bridge in self._api.tables["Bridge"].rows.values():
                        bridge.delvalue("ports", port)

        if names:
            self._commit(edit, wait=True)

    def ensure(self, rows: list[Row], *, wait: bool) -> None:
        """A new port starts on the dead VLAN. After that its VLAN is the L2 agent's business."""

        def edit(txn: Any) -> None:
            bridge = self._bridge()
            for row in rows:
                if interface := self._find("Interface", row.name):
                    for key, value in row.external_ids.items():
                        interface.setkey("external_ids", key, value)
                    continue
                interface = txn.insert(self._api.tables["Interface"])
                interface.name, interface.type, interface.external_ids = row.name, row.type, row.external_ids
                port = txn.insert(self._api.tables["Port"])
                port.name, port.interfaces = row.name, [interface]
                port.tag, port.vlan_mode, port.trunks = _DEAD_VLAN, "trunk", [_DEAD_VLAN]
                bridge.addvalue("ports", port)

        if rows:
            self._commit(edit, wait=wait)

    def close(self) -> None:
        self._api.ovsdb_connection.stop(timeout=2)
