"""A replica of OVSDB, and the integration bridge's rows in it. A batch of ports is one transaction."""

import contextlib
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ovs import poller, stream
from ovs.db import idl
from ovsdbapp.backend.ovs_idl import idlutils

from l3agent.config.settings import OvsSettings
from l3agent.dataplane.ports.queries import run_directory
from l3agent.errors import DataplaneError

# Only what is read: the statistics of thousands of ports would arrive every few seconds.
_COLUMNS = {
    "Open_vSwitch": ["bridges", "cur_cfg", "next_cfg", "manager_options"],
    "Manager": ["target", "inactivity_probe"],
    "Bridge": ["name", "ports"],
    "Port": ["name", "interfaces", "tag", "trunks", "vlan_mode", "other_config"],
    "Interface": ["name", "type", "external_ids", "error"],
}
DEAD_VLAN = 4095
_STOCK_INACTIVITY_PROBE_MS = 10_000


def vlan_fault(tags: list[int], chosen: str | None) -> str | None:
    """The L2 agent notes in a port's `other_config` which tag it has `chosen`."""
    if tags == [DEAD_VLAN]:
        return f"is on VLAN {DEAD_VLAN}, where the switch drops everything"
    if chosen and list(map(str, tags)) != [chosen]:
        return f"is on VLAN {tags[0] if tags else 'none'}, and the L2 agent chose {chosen}"
    return None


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


def _schema(settings: OvsSettings) -> tuple[Any, str, str | None]:
    """OVSDB's schema, the remote that gave it, and the manager to add if that is the local socket."""
    if settings.connection.startswith("ssl:"):
        stream.Stream.ssl_set_private_key_file(settings.ssl_key_file)
        stream.Stream.ssl_set_certificate_file(settings.ssl_cert_file)
        stream.Stream.ssl_set_ca_cert_file(settings.ssl_ca_cert_file)
    # Its failure is reported by `OvsdbClient.wait_for_replica`, with the remedy.
    logging.getLogger(idlutils.__name__).disabled = True
    try:
        return idlutils.get_schema_helper(settings.connection, "Open_vSwitch"), settings.connection, None
    except Exception:
        if not (target := _manager_target(settings.connection)):
            raise
    local = f"unix:{run_directory()}/db.sock"
    return idlutils.get_schema_helper(local, "Open_vSwitch"), local, target


class _Replica(idl.Idl):
    def __init__(self, remote: str, schema: Any, changed: Callable[[str | None], None]) -> None:
        for table, columns in _COLUMNS.items():
            schema.register_columns(table, columns)
        super().__init__(remote, schema)
        self._changed = changed
        # By table and name. The library's own indexes are slow to fill and to search.
        self.named: dict[tuple[str, str], Any] = {}

    def notify(self, event: str, row: Any, updates: Any = None) -> None:
        table = row._table.name
        if table not in ("Bridge", "Port", "Interface"):
            return
        name = row.name
        if event != idl.ROW_DELETE:
            self.named[table, name] = row
        elif self.named.get((table, name)) is row:
            del self.named[table, name]
        # `updates` has the columns that changed.
        if table == "Interface" or hasattr(updates, "tag"):
            self._changed(name)
        elif table == "Bridge" and event == idl.ROW_CREATE:
            # After a lost connection all rows come anew, with no word of those that have gone.
            self._changed(None)


class OvsdbClient:
    """A replica of OVSDB, and transactions with a deadline.

    ovsdbapp's connection holds its lock while it waits for an answer, for ever if none comes. Here a silent
    server holds up only whoever writes.
    Make it in the host's namespace. Hold `lock` to read rows.
    """

    def __init__(self, settings: OvsSettings, changed: Callable[[str | None], None]) -> None:
        self._settings = settings
        self.lock = threading.Condition()
        self.replica: Any = None
        self.remote = settings.connection
        self.missing_manager: str | None = None
        self.has_given_up = self._closed = False
        self._unanswered: Any = None
        self._ready_by = time.monotonic() + settings.timeout
        self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.thread = threading.Thread(target=self._run, args=[changed], name="The OVSDB client", daemon=True)
        self.thread.start()

    def _run(self, changed: Callable[[str | None], None]) -> None:
        try:
            schema, self.remote, self.missing_manager = _schema(self._settings)
        except Exception:
            with self.lock:
                self.has_given_up = True
                return self.lock.notify_all()
        replica = _Replica(self.remote, schema, changed)
        while not self._closed:
            waiter = poller.Poller()
            with self.lock:
                replica.run()
                replica.wait(waiter)
                self.replica = replica if replica.has_ever_connected() else None
                self.lock.notify_all()
            waiter.fd_wait(self._wake, poller.POLLIN)
            waiter.block()
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(self._wake)
        replica.close()

    def wait_for_replica(self) -> None:
        with self.lock:
            self.lock.wait_for(lambda: self.replica or self.has_given_up, self._ready_by - time.monotonic())
        if not self.replica:
            raise DataplaneError(
                f"OVSDB at {self._settings.connection} does not answer",
                "start Open vSwitch, or correct [OVS] ovsdb_connection",
            )

    def find(self, table: str, name: str) -> Any:
        row = self.replica.named.get((table, name))
        return row if row is not None and self.replica.tables[table].rows.get(row.uuid) is row else None

    def rows(self, table: str) -> list[Any]:
        return list(self.replica.tables[table].rows.values())

    def commit(self, edit: Callable[[Any], None]) -> Any:
        """`edit` gets the transaction, and may be called again. While one is unanswered, others fail."""
        silence = DataplaneError(f"OVSDB does not answer within {self._settings.timeout} s")
        deadline = time.monotonic() + self._settings.timeout
        with self.lock:
            if self._unanswered and self._unanswered.commit() == idl.Transaction.INCOMPLETE:
                raise silence
            while True:
                seen, transaction = self.replica.change_seqno, idl.Transaction(self.replica)
                try:
                    edit(transaction)
                except BaseException:
                    transaction.abort()
                    raise
                self._unanswered = transaction
                status = self._outcome(transaction, deadline)
                if status in (transaction.SUCCESS, transaction.UNCHANGED):
                    return transaction
                if status == transaction.TRY_AGAIN and self._has_changed(seen, deadline):
                    continue
                if status in (transaction.TRY_AGAIN, transaction.INCOMPLETE):
                    raise silence
                raise DataplaneError(f"OVSDB refused a change: {str(transaction.get_error())[:200]}")

    def _has_changed(self, seen: int, deadline: float) -> bool:
        left = deadline - time.monotonic()
        return left > 0 and bool(self.lock.wait_for(lambda: self.replica.change_seqno != seen, left))

    def _outcome(self, transaction: Any, deadline: float) -> Any:
        """The first `commit` sends it, and later ones only tell its status."""
        transaction.commit()
        os.eventfd_write(self._wake, 1)
        self.lock.wait_for(
            lambda: transaction.commit() != transaction.INCOMPLETE, deadline - time.monotonic()
        )
        return transaction.commit()

    def close(self) -> None:
        self._closed = True
        os.eventfd_write(self._wake, 1)
        self.thread.join(2)
        if not self.thread.is_alive():
            os.close(self._wake)


class Row(NamedTuple):
    name: str
    type: str
    external_ids: dict[str, str]
    error: str = ""


class Bridge:
    """The integration bridge's rows in OVSDB. A batch of ports is one transaction."""

    def __init__(self, settings: OvsSettings, client: OvsdbClient) -> None:
        self._name, self._timeout = settings.bridge, settings.timeout
        self._client, self._lock, self._find = client, client.lock, client.find
        self._foreign: tuple[int, frozenset[Any]] | None = None
        # The last change for which ovs-vswitchd was awaited.
        self._awaited_cfg = 0

    def _bridge(self) -> Any:
        bridge = self._find("Bridge", self._name)
        if bridge is None:
            raise DataplaneError(
                f"Open vSwitch has no bridge {self._name}",
                "start the L2 agent, or correct [OVS] integration_bridge",
            )
        return bridge

    def _foreign_port_ids(self) -> frozenset[Any]:
        """Listing a bridge's ports takes time in proportion to them, and ours has by far the most."""
        version = self._client.replica.change_seqno
        if self._foreign is None or self._foreign[0] != version:
            own = self._bridge().uuid
            others = (bridge for bridge in self._client.rows("Bridge") if bridge.uuid != own)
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
            return port is not None and port.tag == [DEAD_VLAN]

    def vlan_fault(self, name: str) -> str | None:
        with self._lock:
            port = self._find("Port", name)
            if port is None:
                return None
            tags, chosen = (
                port.trunks if port.vlan_mode == ["trunk"] else port.tag,
                port.other_config.get("tag"),
            )
        return vlan_fault(tags, chosen)

    def rows(self) -> list[Row]:
        with self._lock:
            interfaces = (interface for port in self._bridge().ports for interface in port.interfaces)
            return [Row(row.name, row.type, row.external_ids) for row in interfaces]

    def _switch(self) -> Any:
        return self._client.rows("Open_vSwitch")[0]

    def _wait_for_vswitchd(self, seconds: float) -> None:
        def has_caught_up() -> bool:
            # A database that was made anew counts from 0 again.
            return all(
                row.cur_cfg >= min(self._awaited_cfg, row.next_cfg)
                for row in self._client.rows("Open_vSwitch")
            )

        with self._lock:
            if not self._lock.wait_for(has_caught_up, seconds):
                raise DataplaneError(
                    f"ovs-vswitchd does not respond within {self._timeout} s, though OVSDB does", "start it"
                )

    def _commit(self, edit: Callable[[Any], None], *, wait: bool) -> None:
        """Commit a change. With `wait`, return when ovs-vswitchd has acted, or fail if it is behind."""

        def counted(transaction: Any) -> None:
            edit(transaction)
            self._switch().increment("next_cfg")

        if wait:
            self._wait_for_vswitchd(0)
        transaction = self._client.commit(counted)
        if wait and transaction.commit() == transaction.SUCCESS:
            self._awaited_cfg = transaction.get_increment_new_value()
            self._wait_for_vswitchd(self._timeout)

    def require_vswitchd(self) -> None:
        def edit(_: Any) -> None:
            # A transaction that changes nothing is never sent.
            self._switch().verify("next_cfg")
            self._switch().next_cfg += 1

        self._commit(edit, wait=True)

    def add_missing_manager(self) -> None:
        """Have OVSDB listen on the configured address, as the stock agent does."""
        target = self._client.missing_manager

        def edit(txn: Any) -> None:
            if all(manager.target != target for manager in self._switch().manager_options):
                manager = txn.insert(self._client.replica.tables["Manager"])
                manager.target, manager.inactivity_probe = target, _STOCK_INACTIVITY_PROBE_MS
                self._switch().addvalue("manager_options", manager)

        if target:
            self._commit(edit, wait=False)
            self._client.missing_manager = None

    def remove(self, names: list[str]) -> None:
        def edit(_: Any) -> None:
            for name in names:
                if port := self._find("Port", name):
                    for bridge in self._client.rows("Bridge"):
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
                interface = txn.insert(self._client.replica.tables["Interface"])
                interface.name, interface.type, interface.external_ids = row.name, row.type, row.external_ids
                port = txn.insert(self._client.replica.tables["Port"])
                port.name, port.interfaces = row.name, [interface]
                port.tag, port.vlan_mode, port.trunks = DEAD_VLAN, "trunk", [DEAD_VLAN]
                bridge.addvalue("ports", port)

        if rows:
            self._commit(edit, wait=wait)
