"""A scripted Neutron server on the lab's broker: it gives both agents the same work, and answers at once."""

import threading
import time
from collections.abc import Iterable
from typing import Any, Literal

from l3agent.rpc.transport import Method
from lab import config
from tests.functional.support.neutron import Neutron
from tests.functional.support.resources import FloatingIP, Network, Port, Router, Subnet
from tests.hosts.support.server import ScriptedServer

Kind = Literal["legacy", "centralized", "distributed"]

# The host that has each kind of component. Its name gives its agent_mode.
HOST_OF: dict[Kind, str] = {"legacy": "net3", "centralized": "net1", "distributed": "cmp1"}
EXTERNAL, UPSTREAM = "198.18.0.0/16", "198.18.0.1"


class Script(Neutron):
    """Routers of one kind. Each has a gateway, two subnets, and a VM with a floating IP."""

    def __init__(self, kind: Kind, hosts: Iterable[str] = (), first_address: int = 10) -> None:
        """Scripts that run side by side need different `first_address`es on the external network."""
        # A stock server cannot ask for the centralized component alone.
        super().__init__(plugin=kind == "centralized")
        self.kind, self.hosts = kind, list(hosts) or [HOST_OF[kind]]
        self.modes = {"net1": "dvr_snat", "net2": "dvr_snat", "net3": "legacy", "cmp1": "dvr"}
        self.modes |= dict.fromkeys(self.hosts, self.modes[HOST_OF[kind]])
        self.external = self.network(Subnet(EXTERNAL, first_free=first_address))
        self.vms: dict[Router, list[Port]] = {}
        self._by_id: dict[str, Router] = {}
        self._by_subnet: dict[str, list[Port]] = {}
        # Unix times: of the first request for the list of routers, and of each router's latest description.
        self.first_asked: float | None = None
        self.described: dict[str, float] = {}
        self.rpc_get_agent_gateway_port(self.hosts[0], self.external.id)

    def add_routers(self, count: int, ha: bool = False, inner: str = "10.1.0.0/16") -> list[Router]:
        added = []
        for _ in range(count):
            networks = self.network(inner), self.network("10.2.0.0/16")
            hosts = ["net1"] if self.kind == "distributed" else self.hosts
            router = Router(hosts, distributed=self.kind != "legacy", ha=ha)
            router.set_gateway(self.external)
            for network in networks:
                router.add_interface(network)
                self._by_subnet[network.subnets[0].id] = []
            for port in router.active_snat_ports:
                self._by_subnet[port.network.subnets[0].id].append(port)
            self.vms[router] = []
            router.add_floating_ip(self.add_vm(router)).status = "ACTIVE"
            self._by_id[router.id] = router
            added.append(router)
        self.routers += added
        return added

    def add_vm(self, router: Router) -> Port:
        """All VMs of a router share a MAC, so that one guest can stand in for them."""
        network: Network = router.interfaces[0].network
        port: Port = network.port("compute:nova", self.hosts[0] if self.kind == "distributed" else "cmp1")
        port.mac = self.vms[router][0].mac if self.vms[router] else port.mac
        self.vms[router].append(port)
        self._by_subnet[network.subnets[0].id].append(port)
        return port

    def add_floating_ip(self, router: Router, port: Port) -> FloatingIP:
        floating_ip: FloatingIP = router.add_floating_ip(port)
        return floating_ip

    def _floating_ips(self, router: Router, host: str) -> list[dict[str, Any]]:
        more = {"floating_network_id": self.external.id, "router_id": router.id}
        return [ip | more for ip in super()._floating_ips(router, host)]

    def has(self, router_id: str) -> bool:
        return router_id in self._by_id

    def _asked(self) -> list[str]:
        self.first_asked = self.first_asked or time.time()
        return list(self._by_id)

    def rpc_get_router_ids(self, host: str) -> list[str]:
        return self._asked()

    def rpc_get_centralized_router_ids(self, host: str, auto_schedule: bool = False) -> list[str]:
        return self._asked()

    def rpc_get_distributed_router_ids(self, host: str) -> list[str]:
        return []

    def rpc_sync_routers(self, host: str, router_ids: list[str] | None) -> list[dict[str, Any]]:
        ids = router_ids or list(self._by_id)
        replies = [self.describe(self._by_id[router_id], host) for router_id in ids]
        self.described |= dict.fromkeys(ids, time.time())
        return replies

    rpc_sync_centralized_routers = rpc_sync_routers

    def rpc_sync_distributed_routers(self, host: str, router_ids: list[str]) -> list[dict[str, Any]]:
        return []

    def rpc_get_ports_by_subnet(self, host: str, subnet_id: str) -> list[dict[str, Any]]:
        return [port.describe() for port in self._by_subnet[subnet_id]]

    def rpc_get_agent_gateway_port(self, host: str, network_id: str) -> dict[str, Any]:
        if (host, network_id) not in self.agent_gateways:
            self.agent_gateways[host, network_id] = self.external.port("network:floatingip_agent_gateway")
        return dict(self.agent_gateways[host, network_id].describe())

    def rpc_update_floatingip_statuses(self, router_id: str, fip_statuses: dict[str, str]) -> None:
        for ip in self._by_id[router_id].floating_ips if router_id in self._by_id else ():
            ip.status = fip_statuses.get(ip.id, ip.status)

    def rpc_get_service_plugin_list(self) -> list[str]:
        return ["L3_ROUTER_NAT"]

    def rpc_get_networks(self, filters: object = None, fields: object = None) -> list[dict[str, Any]]:
        return [{"id": self.external.id}]


class Replay(ScriptedServer):
    """Answers each host from the last script that has it."""

    script: Script

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._scripts: dict[str, Script] = {}
        super().__init__(Script("legacy"), config.TRANSPORT_URL)

    def serve(self, script: Script) -> None:
        with self.lock:
            self.script = script
            self._scripts |= dict.fromkeys(script.hosts, script)

    def _script_of(self, router_id: str) -> Script:
        return next((script for script in self._scripts.values() if script.has(router_id)), self.script)

    def answer(self, method: Method, arguments: dict[str, Any]) -> object:
        with self.lock:
            script = self._scripts.get(arguments.get("host", "")) or self._script_of(
                arguments.get("router_id", "")
            )
            return getattr(script, f"rpc_{method.name}")(**arguments)

    def notify(self, routers: Iterable[Router]) -> None:
        ids = [router.id for router in routers]
        for host in self._script_of(ids[0]).hosts:
            self.cast(host, "routers_updated", "1.1", routers=ids)
