"""The integration bridge's rows in OVSDB. A batch of ports is one transaction."""

from collections.abc import Callable
from typing import Any, NamedTuple

from l3agent.config.settings import OvsSettings
from l3agent.dataplane.ports.ovsdb_client import OvsdbClient
from l3agent.errors import DataplaneError

_DEAD_VLAN = 4095
_STOCK_INACTIVITY_PROBE_MS = 10_000


class Row(NamedTuple):
    name: str
    type: str
    external_ids: dict[str, str]
    error: str = ""


class Bridge:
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
            return port is not None and port.tag == [_DEAD_VLAN]

    def vlan_fault(self, name: str) -> str | None:
        """The L2 agent notes in `other_config` which tag it has chosen."""
        with self._lock:
            port = self._find("Port", name)
            if port is None:
                return None
            tags, chosen = (
                port.trunks if port.vlan_mode == ["trunk"] else port.tag,
                port.other_config.get("tag"),
            )
        if tags == [_DEAD_VLAN]:
            return f"is on VLAN {_DEAD_VLAN}, where the switch drops everything"
        if chosen and list(map(str, tags)) != [chosen]:
            return f"is on VLAN {tags[0] if tags else 'none'}, and the L2 agent chose {chosen}"
        return None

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
        """With `wait`, it returns when ovs-vswitchd has acted, or fails at once if that is still behind."""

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
        """As the stock agent does, for whatever else on the host expects to find it."""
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
                port.tag, port.vlan_mode, port.trunks = _DEAD_VLAN, "trunk", [_DEAD_VLAN]
                bridge.addvalue("ports", port)

        if rows:
            self._commit(edit, wait=wait)
