"""Third-party extensions that use neutron-lib's `L3AgentExtension` hooks."""

import concurrent.futures
import copy
import dataclasses
import importlib.metadata
import logging
from typing import Any, NoReturn

from l3agent.agent.core import Core, Part
from l3agent.agent.tracker import Priority, Reconciled, RouterSlot, Slot
from l3agent.errors import ConfigError, one_line
from l3agent.features import registry
from l3agent.loop import Timer
from l3agent.model.components import NamespaceId

LOG = logging.getLogger(__name__)

ENTRY_POINTS = "neutron.agent.l3.extensions"
# How long a teardown waits for `delete_router`.
_TIMEOUT = 5.0


def _needs_stock(name: str) -> ConfigError:
    return ConfigError(
        f"[agent] extensions: {name} needs the stock agent's internals, and would silently do nothing",
        "remove it, or keep the stock agent on this host",
    )


@dataclasses.dataclass
class ExtensionRouterInfo:
    """The part of the stock agent's router object that an extension can use here."""

    router_id: str
    router: dict[str, Any]
    ns_name: str
    ha_state: str | None = None

    @property
    def internal_ports(self) -> list[dict[str, Any]]:
        return list(self.router.get("_interfaces", ()))

    @property
    def ex_gw_port(self) -> dict[str, Any] | None:
        return self.router.get("gw_port")


class ExtensionApi:
    def __init__(self, name: str, routers: dict[str, ExtensionRouterInfo]) -> None:
        self._name, self._routers = name, routers

    def get_router_info(self, router_id: str) -> ExtensionRouterInfo | None:
        return self._routers.get(router_id)

    def get_router_hosting_port(self, port_id: str) -> ExtensionRouterInfo | None:
        infos = list(self._routers.values())
        return next((info for info in infos if any(p["id"] == port_id for p in info.internal_ports)), None)

    def get_routers_in_project(self, project_id: str) -> list[ExtensionRouterInfo]:
        return [info for info in list(self._routers.values()) if info.router.get("project_id") == project_id]

    def is_router_in_namespace(self, router_id: str) -> bool:
        return router_id in self._routers

    def register_router(self, features: object, router_cls: object) -> NoReturn:
        raise _needs_stock(self._name)


def find(name: str) -> importlib.metadata.EntryPoint:
    entry = next(iter(importlib.metadata.entry_points(group=ENTRY_POINTS, name=name)), None)
    # These drive the stock agent's own router objects and iptables managers.
    stock_only = {"neutron", *(each for feature in registry.feature_types() for each in feature.replaces)}
    if name in stock_only or (entry and entry.module.partition(".")[0] in stock_only):
        raise _needs_stock(name)
    if entry is None:
        raise ConfigError(
            f"[agent] extensions: no extension is called {name!r}", "install it, or remove the name"
        )
    return entry


def load(name: str, mode: str, connection: object, routers: dict[str, ExtensionRouterInfo]) -> Any:
    entry = find(name)
    try:
        extension = entry.load()()
        extension.consume_api(ExtensionApi(name, routers))
        extension.initialize(connection, mode)
    except ConfigError:
        raise
    except Exception as error:
        if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "neutron":
            raise _needs_stock(name) from error
        raise ConfigError(f"[agent] extensions: {name} did not start: {one_line(error)}") from error
    return extension


def _call(name: str, extension: Any, hook: str, data: dict[str, Any]) -> None:
    from neutron_lib import context

    try:
        getattr(extension, hook)(context.get_admin_context_without_session(), copy.deepcopy(data))
    except BaseException:
        LOG.exception("Extension %s failed in %s", name, hook)


class Extensions(Part):
    """Tells extensions of routers, as stock does. Each has a thread, so a slow one delays only itself."""

    def __init__(self, core: Core, names: list[str]) -> None:
        super().__init__(core)
        self._host = core.settings.host
        self._routers: dict[str, ExtensionRouterInfo] = {}
        # By router: its namespaces, each with the serial of the fetch that the extensions were last told of.
        self._told: dict[str, dict[NamespaceId, int]] = {}
        # The namespaces whose removal waits for `delete_router`.
        self._deleting: set[NamespaceId] = set()
        self._loaded = [
            (
                name,
                load(name, self._host.mode, core.api, self._routers),
                concurrent.futures.ThreadPoolExecutor(1),
            )
            for name in names
        ]

    def _tell(self, hook: str, data: dict[str, Any]) -> list[concurrent.futures.Future[None]]:
        return [thread.submit(_call, name, extension, hook, data) for name, extension, thread in self._loaded]

    def may_remove(self, slot: Slot) -> bool:
        router_id = slot.name.owner_id
        namespaces = self._told.get(router_id, {})
        if namespaces.pop(slot.name, None) is not None:
            if namespaces:
                self._routers[router_id].ns_name = min(namespaces)
            else:
                del self._told[router_id]
                self._delete(slot, self._routers[router_id])
        return slot.name not in self._deleting

    def _delete(self, slot: Slot, info: ExtensionRouterInfo) -> None:
        """Call `delete_router`, and give it a while. Only this namespace's removal waits for that."""

        def go_on() -> None:
            self._deleting.discard(slot.name)
            if self._routers.get(info.router_id) is info:
                del self._routers[info.router_id]
            self._due.wake(slot, Priority.NOTIFIED)

        def check() -> None:
            if deadline.is_running and all(call.done() for call in calls):
                deadline.start(0)

        self._deleting.add(slot.name)
        deadline, calls = Timer(self._loop, go_on), self._tell("delete_router", info.router)
        deadline.start(_TIMEOUT)
        for call in calls:
            call.add_done_callback(lambda _: self._loop.post(check))

    def is_busy(self) -> bool:
        return bool(self._deleting)

    def reconciled(self, done: Reconciled) -> None:
        component, slot = done.component, done.slot
        if not self._loaded or component is None or component.is_restored or done.outcome.broken:
            return
        known = self._routers[component.router_id] if component.router_id in self._told else None
        namespaces = self._told.setdefault(component.router_id, {})
        if namespaces.get(slot.name) != component.serial:
            first, namespaces[slot.name] = slot.name not in namespaces, component.serial
            self._routers[component.router_id] = ExtensionRouterInfo(
                component.router_id, component.raw, min(namespaces), known.ha_state if known else None
            )
            self._tell("update_router" if known else "add_router", component.raw)
            if first and isinstance(slot, RouterSlot) and slot.primary is not None:
                self.ha_role_heard(slot, changed=True)

    def ha_role_heard(self, slot: RouterSlot, changed: bool) -> None:
        router_id = slot.name.owner_id
        if changed and slot.component and slot.name in self._told.get(router_id, ()):
            state = self._routers[router_id].ha_state = "primary" if slot.primary else "backup"
            ndp = bool(slot.component.info.router.enable_ndp_proxy)
            data = {"router_id": router_id, "state": state, "host": self._host.name, "enable_ndp_proxy": ndp}
            self._tell("ha_state_change", data)
