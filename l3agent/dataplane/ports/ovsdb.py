"""The integration bridge's rows in OVSDB. A batch of ports is one transaction."""

import contextlib
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ovs import stream
from ovsdbapp import exceptions
from ovsdbapp.backend.ovs_idl import command, connection, idlutils
from ovsdbapp.schema.open_vswitch import impl_idl

from l3agent.config.dataplane_settings import OvsSettings
from l3agent.errors import DataplaneError, one_line

_DEAD_VLAN = 4095
_STOCK_INACTIVITY_PROBE_MS = 10_000
# Only what is read: the statistics of thousands of ports would arrive every few seconds.
_COLUMNS = {
    "Open_vSwitch": ["bridges", "cur_cfg", "next_cfg", "manager_options"],
    "Manager": ["target", "inactivity_probe"],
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


class _Transaction(impl_idl.OvsVsctlTransaction):
    """It leaves the wait for ovs-vswitchd to the caller, who can then tell that silence from OVSDB's."""

    next_cfg = 0

    def do_post_commit(self, txn: Any) -> None:
        self.next_cfg = txn.get_increment_new_value()


class _Idl(connection.OvsdbIdl):
    def __init__(self, remote: str, helper: Any) -> None:
        super().__init__(remote, helper)
        self.switch_changed = threading.Event()

    def notify(self, event: str, row: Any, updates: Any = None) -> None:
        if hasattr(row, "cur_cfg"):
            self.switch_changed.set()


def _connect(remote: str, timeout: int) -> Any:
    helper = idlutils.get_schema_helper(remote, "Open_vSwitch")
    for table, columns in _COLUMNS.items():
        helper.register_columns(table, columns)
    link = connection.Connection(_Idl(remote, helper), timeout)
    # ovsdbapp keeps the connection on the class.
    return type("Api", (impl_idl.OvsdbIdl,), {"_ovsdb_connection": None})(link)


def _manager_target(remote: str) -> str | None:
    """What OVSDB must listen on for this remote, if that is a TCP address of this host."""
    match = re.fullmatch(r"tcp:(\[?([0-9a-fA-F.:]+)\]?):(\d+)", remote)
    if not match:
        return None
    try:
        with socket.socket(socket.AF_INET6 if ":" in match[2] else socket.AF_INET) as probe:
            probe.bind((match[2], 0))
    except OSError:
        return None
    return f"ptcp:{match[3]}:{match[1]}"


def _open(settings: OvsSettings) -> tuple[Any, str | None]:
    """The API, and the manager that is missing if it had to be reached by the socket that ovs-vsctl uses."""
    if settings.connection.startswith("ssl:"):
        stream.Stream.ssl_set_private_key_file(settings.ssl_key_file)
        stream.Stream.ssl_set_certificate_file(settings.ssl_cert_file)
        stream.Stream.ssl_set_ca_cert_file(settings.ssl_ca_cert_file)
    # Its failure is reported below, with the remedy.
    logging.getLogger(idlutils.__name__).disabled = True
    try:
        return _connect(settings.connection, settings.timeout), None
    except Exception as error:
        if target := _manager_target(settings.connection):
            directory = os.environ.get("OVS_RUNDIR", "/var/run/openvswitch")
            with contextlib.suppress(Exception):
                return _connect(f"unix:{directory}/db.sock", settings.timeout), target
        raise DataplaneError(
            f"OVSDB at {settings.connection} does not answer: "
            "start Open vSwitch, or correct [OVS] ovsdb_connection"
        ) from error


class Bridge:
    """Make it in the host's namespace: its thread reconnects from there."""

    def __init__(self, settings: OvsSettings) -> None:
        self._name, self._timeout = settings.bridge, settings.timeout
        self._api, self._missing_manager = _open(settings)
        self._lock = self._api.ovsdb_connection.lock
        self._foreign: tuple[int, frozenset[Any]] | None = None
        # The last change for which ovs-vswitchd was awaited.
        self._awaited_cfg = 0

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

    def _switch(self) -> Any:
        return next(iter(self._api.tables["Open_vSwitch"].rows.values()))

    def _vswitchd_is_behind(self) -> bool:
        with self._lock:
            # A database that was made anew counts from 0 again.
            return bool(self._switch().cur_cfg < min(self._awaited_cfg, self._switch().next_cfg))

    def _wait_for_vswitchd(self, seconds: float) -> None:
        deadline, changed = time.monotonic() + seconds, self._api.idl.switch_changed
        while self._vswitchd_is_behind():
            if not changed.wait(max(deadline - time.monotonic(), 0)):
                raise DataplaneError(
                    f"ovs-vswitchd does not respond within {self._timeout} s, though OVSDB does: start it"
                )
            changed.clear()

    def _commit(self, edit: Callable[[Any], None], *, wait: bool) -> None:
        """With `wait`, it returns when ovs-vswitchd has acted, or fails at once if that is still behind."""
        if wait:
            self._wait_for_vswitchd(0)
        transaction = _Transaction(self._api, self._api.ovsdb_connection, check_error=True, log_errors=False)
        transaction.add(_Edit(self._api, edit))
        try:
            transaction.commit()
        except DataplaneError:
            raise
        except exceptions.TimeoutException as error:
            raise DataplaneError(f"OVSDB does not answer within {self._timeout} s") from error
        except Exception as error:
            raise DataplaneError(f"OVSDB refused a change: {one_line(error)[:200]}") from error
        if wait:
            self._awaited_cfg = transaction.next_cfg
            self._wait_for_vswitchd(self._timeout)

    def require_vswitchd(self) -> None:
        def edit(_: Any) -> None:
            # A transaction that changes nothing is never sent.
            self._switch().verify("next_cfg")
            self._switch().next_cfg += 1

        self._commit(edit, wait=True)

    def add_missing_manager(self) -> None:
        """As the stock agent does, for whatever else on the host expects to find it."""
        target = self._missing_manager

        def edit(txn: Any) -> None:
            if all(manager.target != target for manager in self._switch().manager_options):
                manager = txn.insert(self._api.tables["Manager"])
                manager.target, manager.inactivity_probe = target, _STOCK_INACTIVITY_PROBE_MS
                self._switch().addvalue("manager_options", manager)

        if target:
            self._commit(edit, wait=False)
            self._missing_manager = None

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
