"""Third-party extensions that use neutron-lib's `L3AgentExtension` hooks."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import importlib.metadata
import logging
from typing import Any, NoReturn

from l3agent.agent.events import Observer, Work
from l3agent.agent.slots import Component
from l3agent.errors import ConfigError, one_line
from l3agent.model.router_info import HostSettings
from l3agent.state.dataplane import Outcome
from l3agent.state.names import owner_id
from l3agent.state.namespace import Absent

LOG = logging.getLogger(__name__)

ENTRY_POINTS = "neutron.agent.l3.extensions"
# These drive the stock agent's own router objects and iptables managers.
_STOCK_ONLY_PACKAGES = frozenset({"neutron", "neutron_fwaas", "neutron_vpnaas"})
_STOCK_ONLY_NAMES = frozenset({"vpnaas", "fwaas", "fwaas_v2", "fwaas_v2_log", "snat_log"})
# How long a teardown waits for `delete_router`.
_PATIENCE = 5.0


def _needs_stock(name: str) -> ConfigError:
    return ConfigError(
        f"[agent] extensions: {name} needs the stock agent's internals, and would silently do nothing: "
        "remove it, or keep the stock agent on this host"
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
    if name in _STOCK_ONLY_NAMES or (entry and entry.module.partition(".")[0] in _STOCK_ONLY_PACKAGES):
        raise _needs_stock(name)
    if entry is None:
        raise ConfigError(
            f"[agent] extensions: no extension is called {name!r}: install it, or remove the name"
        )
    return entry


class Extensions(Observer):
    """Events are per router, as in stock. Each extension has a thread, so a slow one delays only itself."""

    def __init__(self, names: list[str], host: HostSettings, connection: object) -> None:
        self._host = host
        self._routers: dict[str, ExtensionRouterInfo] = {}
        self._namespaces: dict[str, set[str]] = {}
        self._told: dict[str, float] = {}
        self._loaded = [
            (name, self._load(name, connection), concurrent.futures.ThreadPoolExecutor(1)) for name in names
        ]

    def _load(self, name: str, connection: object) -> Any:
        entry = find(name)
        try:
            extension = entry.load()()
            extension.consume_api(ExtensionApi(name, self._routers))
            extension.initialize(connection, self._host.mode)
        except ConfigError:
            raise
        except Exception as error:
            if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "neutron":
                raise _needs_stock(name) from error
            raise ConfigError(f"[agent] extensions: {name} did not start: {one_line(error)}") from error
        return extension

    def _tell(self, hook: str, data: dict[str, Any]) -> list[concurrent.futures.Future[None]]:
        from neutron_lib import context

        def call(name: str, extension: Any) -> None:
            try:
                getattr(extension, hook)(context.get_admin_context_without_session(), copy.deepcopy(data))
            except BaseException:
                LOG.exception("Extension %s failed in %s", name, hook)

        return [thread.submit(call, name, extension) for name, extension, thread in self._loaded]

    def about_to_program(self, work: Work) -> None:
        name, router_id = work.job.name, owner_id(work.job.name)
        namespaces = self._namespaces.get(router_id, set())
        if isinstance(work.job, Absent) and name in namespaces:
            namespaces.remove(name)
            del self._told[name]
            info = self._routers[router_id]
            if namespaces:
                info.ns_name = min(namespaces)
            else:
                concurrent.futures.wait(self._tell("delete_router", info.router), _PATIENCE)
                del self._routers[router_id], self._namespaces[router_id]

    def programmed(self, work: Work, outcome: Outcome, seconds: float) -> None:
        component, name = work.component, work.job.name
        if component is None or outcome.broken or self._told.get(name) == component.fetched_at:
            return
        self._told[name] = component.fetched_at
        namespaces = self._namespaces.setdefault(component.router_id, set())
        namespaces.add(name)
        known = self._routers.get(component.router_id)
        state = known.ha_state if known else None
        self._routers[component.router_id] = ExtensionRouterInfo(
            component.router_id, component.raw, min(namespaces), state
        )
        self._tell("update_router" if known else "add_router", component.raw)

    def ha_changed(self, component: Component, primary: bool) -> None:
        state = "primary" if primary else "backup"
        with contextlib.suppress(KeyError):
            self._routers[component.router_id].ha_state = state
        ndp = bool(component.facts.router.enable_ndp_proxy)
        self._tell(
            "ha_state_change",
            {
                "router_id": component.router_id,
                "state": state,
                "host": self._host.name,
                "enable_ndp_proxy": ndp,
            },
        )
