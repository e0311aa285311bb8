"""The demo's one router, and a server that says which of its components this host has."""

import uuid
from typing import Any, NamedTuple

from l3agent.model.component_protocol import RPC_NAMESPACE
from l3agent.model.components import ComponentType
from l3agent.rpc.transport import Method

HOST = "demo"
ROUTER_ID = "d0d0d0d0-0000-4000-8000-000000000001"


class DemoNetwork(NamedTuple):
    prefix: str

    @property
    def id(self) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_OID, self.prefix))

    def at(self, number: int) -> "DemoPlacement":
        return DemoPlacement(self, f"{self.prefix}.{number}")


class DemoPlacement(NamedTuple):
    network: DemoNetwork
    ip: str

    @property
    def id(self) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_OID, self.ip))

    @property
    def mac(self) -> str:
        return "fa:16:" + bytes(map(int, self.ip.split("."))).hex(":")

    def port(self) -> dict[str, Any]:
        network = self.network
        return {
            "id": self.id,
            "network_id": network.id,
            "mac_address": self.mac,
            "fixed_ips": [{"ip_address": self.ip, "subnet_id": network.id}],
            "subnets": [{"id": network.id, "cidr": f"{network.prefix}.0/24", "gateway_ip": network.at(1).ip}],
        }


RED, BLUE, EXTERNAL = DemoNetwork("10.0.1"), DemoNetwork("10.0.2"), DemoNetwork("203.0.113")
VM_A, VM_B, OUTSIDE = RED.at(10), BLUE.at(20), EXTERNAL.at(1)
GATEWAY, FLOATING = EXTERNAL.at(2), EXTERNAL.at(100)

_ROUTER = {
    "id": ROUTER_ID,
    "distributed": True,
    "gw_port": GATEWAY.port(),
    "_interfaces": [network.at(1).port() for network in (RED, BLUE)],
    "_snat_router_interfaces": [network.at(2).port() for network in (RED, BLUE)],
    "_floatingip_agent_interfaces": [EXTERNAL.at(3).port()],
    "_floatingips": [
        {"id": FLOATING.id, "floating_ip_address": FLOATING.ip, "fixed_ip_address": VM_A.ip, "host": HOST}
    ],
    "_neighbours": {vm.network.id: [{"ip_address": vm.ip, "mac_address": vm.mac}] for vm in (VM_A, VM_B)},
}


class DemoServer(NamedTuple):
    """A transport that speaks the per-component protocol."""

    sides: frozenset[ComponentType]

    def call(self, method: Method, arguments: dict[str, Any], timeout: float | None = None) -> Any:
        if method.name == "get_service_plugin_list":
            return [RPC_NAMESPACE]
        return [_ROUTER for side in self.sides if method.name == f"sync_{side}_routers"]
