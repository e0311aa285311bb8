"""A replica of OVSDB, and transactions with a deadline.

ovsdbapp's connection holds its lock while it waits for an answer, for ever if none comes. Here a silent
server holds up only whoever writes.
"""

import contextlib
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from ovs import poller, stream
from ovs.db import idl
from ovsdbapp.backend.ovs_idl import idlutils

from l3agent.config.settings import OvsSettings
from l3agent.errors import DataplaneError

# Only what is read: the statistics of thousands of ports would arrive every few seconds.
_COLUMNS = {
    "Open_vSwitch": ["bridges", "cur_cfg", "next_cfg", "manager_options"],
    "Manager": ["target", "inactivity_probe"],
    "Bridge": ["name", "ports"],
    "Port": ["name", "interfaces", "tag", "trunks", "vlan_mode", "other_config"],
    "Interface": ["name", "type", "external_ids", "error"],
}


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
    """It, the remote that gave it, and the manager that is missing if that is the socket of ovs-vsctl."""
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
    local = f"unix:{os.environ.get('OVS_RUNDIR', '/var/run/openvswitch')}/db.sock"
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
    """Make it in the host's namespace. Hold `lock` to read rows."""

    def __init__(self, settings: OvsSettings, changed: Callable[[str | None], None]) -> None:
        self._settings = settings
        self.lock = threading.Condition()
        self.replica: Any = None
        self.missing_manager: str | None = None
        self.has_given_up = self._closed = False
        self._unanswered: Any = None
        self._ready_by = time.monotonic() + settings.timeout
        self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.thread = threading.Thread(target=self._run, args=[changed], name="The OVSDB client", daemon=True)
        self.thread.start()

    def _run(self, changed: Callable[[str | None], None]) -> None:
        try:
            schema, remote, self.missing_manager = _schema(self._settings)
        except Exception:
            with self.lock:
                self.has_given_up = True
                return self.lock.notify_all()
        replica = _Replica(remote, schema, changed)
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
