"""Neutron's REST API. Resources are the dictionaries that it returns."""

import ipaddress
from collections.abc import Callable, Sequence
from typing import Any

import requests

from lab.config import API_URL
from lab.waiting import DEADLINE, LabError

Resource = dict[str, Any]

L3_AGENT = "L3 agent"
OVS_AGENT = "Open vSwitch agent"


class ApiError(LabError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _singular(collection: str) -> str:
    name = collection.rsplit("/", 1)[-1].replace("-", "_")
    return name[:-3] + "y" if name.endswith("ies") else name[:-1]


class Api:
    def __init__(self, headers: Callable[[], dict[str, str]] = dict) -> None:
        """`headers` gives those that each request needs, such as a token."""
        self._headers = headers

    def request(self, method: str, path: str, body: Any = None, **query: object) -> Any:
        with requests.Session() as session:
            session.trust_env = False
            reply = session.request(
                method,
                f"{API_URL}/v2.0/{path}",
                json=body,
                headers=self._headers(),
                params=query,  # type: ignore[arg-type]
                timeout=DEADLINE,
            )
        if not reply.ok:
            raise ApiError(reply.status_code, f"{method} {path}: {reply.status_code} {reply.text[:500]}")
        return reply.json() if reply.content else None

    def create(self, collection: str, **fields: object) -> Resource:
        name = _singular(collection)
        return dict(self.request("POST", collection, {name: fields})[name])

    def show(self, collection: str, id: str) -> Resource:
        return dict(self.request("GET", f"{collection}/{id}")[_singular(collection)])

    def update(self, collection: str, id: str, **fields: object) -> Resource:
        name = _singular(collection)
        return dict(self.request("PUT", f"{collection}/{id}", {name: fields})[name])

    def delete(self, collection: str, id: str) -> None:
        self.request("DELETE", f"{collection}/{id}")

    def find(self, collection: str, **filters: object) -> list[Resource]:
        reply = self.request("GET", collection, None, **filters)
        return next(list(items) for key, items in reply.items() if not key.endswith("_links"))

    def subnet(self, network: Resource, cidr: str, **fields: object) -> Resource:
        """Add a subnet, also to the network's `subnets`. An IPv6 tenant subnet uses SLAAC."""
        prefix = ipaddress.ip_network(cidr)
        defaults: Resource = {"enable_dhcp": False, "gateway_ip": str(prefix[1])}
        if prefix.version == 6 and not network["router:external"]:
            defaults.update(enable_dhcp=True, ipv6_ra_mode="slaac", ipv6_address_mode="slaac")
        subnet = self.create(
            "subnets", network_id=network["id"], cidr=cidr, ip_version=prefix.version, **(defaults | fields)
        )
        network["subnets"].append(subnet["id"])
        return subnet

    def network(self, name: str, *cidrs: str, **fields: object) -> Resource:
        network = self.create("networks", name=name, **fields)
        for cidr in cidrs:
            self.subnet(network, cidr)
        return network

    def external_network(self, *cidrs: str, name: str = "external") -> Resource:
        """The flat network that leads outside. There can be only one at a time."""
        provider = {"provider:network_type": "flat", "provider:physical_network": "public"}
        return self.network(name, *cidrs, **{"router:external": True}, **provider)

    def router(
        self,
        name: str,
        external: Resource | None = None,
        networks: Sequence[Resource] = (),
        *,
        distributed: bool = False,
        ha: bool = False,
        host: str | None = None,
        **fields: object,
    ) -> Resource:
        """Create a router with an interface on every subnet of `networks`, bound to `host` if given."""
        # Built while disabled, so that agents fetch it once. The stock agent also leaves forwarding off in
        # a snat- namespace if it learns of the gateway and a new interface in the same update.
        enabled = fields.pop("admin_state_up", True)
        router = self.create(
            "routers", name=name, distributed=distributed, ha=ha, admin_state_up=False, **fields
        )
        if host:
            self.schedule(router, host)
        if external:
            self.update("routers", router["id"], external_gateway_info={"network_id": external["id"]})
        for network in networks:
            for subnet_id in network["subnets"]:
                self.add_interface(router, subnet_id=subnet_id)
        if enabled:
            return self.update("routers", router["id"], admin_state_up=True)
        return self.show("routers", router["id"])

    def add_interface(self, router: Resource, **subnet_or_port: str) -> Resource:
        return dict(self.request("PUT", f"routers/{router['id']}/add_router_interface", subnet_or_port))

    def remove_interface(self, router: Resource, **subnet_or_port: str) -> None:
        self.request("PUT", f"routers/{router['id']}/remove_router_interface", subnet_or_port)

    def floating_ip(self, external: Resource, port_id: str | None = None, **fields: object) -> Resource:
        return self.create("floatingips", floating_network_id=external["id"], port_id=port_id, **fields)

    def port_revisions(self) -> dict[str, int]:
        ports = self.find("ports", fields=["id", "revision_number"])
        return {port["id"]: port["revision_number"] for port in ports}

    def agent(self, host: str, agent_type: str = L3_AGENT) -> Resource | None:
        return next(iter(self.find("agents", host=host, agent_type=agent_type)), None)

    def hosting(self, router: Resource) -> dict[str, str | None]:
        """The hosts that a router is bound to, each with its HA state."""
        agents = self.find(f"routers/{router['id']}/l3-agents")
        return {agent["host"]: agent.get("ha_state") for agent in agents}

    def schedule(self, router: Resource, *hosts: str) -> None:
        """Bind a router to exactly these hosts, through the scheduler API."""
        agents = {agent["host"]: agent["id"] for agent in self.find("agents", agent_type=L3_AGENT)}
        bound = self.hosting(router)
        for host in bound.keys() - hosts:
            self.delete(f"agents/{agents[host]}/l3-routers", router["id"])
        for host in hosts:
            if host not in bound:
                self.request("POST", f"agents/{agents[host]}/l3-routers", {"router_id": router["id"]})

    def delete_router(self, router: Resource) -> None:
        """Delete a router, and first whatever would forbid that."""
        for floating_ip in self.find("floatingips", router_id=router["id"]):
            for forwarding in floating_ip.get("port_forwardings", ()):
                self.delete(f"floatingips/{floating_ip['id']}/port_forwardings", forwarding["id"])
            self.delete("floatingips", floating_ip["id"])
        # Older servers cannot filter these.
        for proxy in self.find("ndp_proxies"):
            if proxy["router_id"] == router["id"]:
                self.delete("ndp_proxies", proxy["id"])
        if self.show("routers", router["id"])["routes"]:
            self.update("routers", router["id"], routes=[])
        for port in self.find("ports", device_id=router["id"]):
            if port["device_owner"].endswith(("_interface", "_distributed")) and (
                port["device_owner"] != "network:router_ha_interface"
            ):
                self.remove_interface(router, port_id=port["id"])
        self.delete("routers", router["id"])

    def _delete_services(self) -> None:
        extensions = {extension["alias"] for extension in self.find("extensions")}
        kinds = ("ipsec-site-connections", "vpnservices", "endpoint-groups", "ikepolicies", "ipsecpolicies")
        collections = [f"vpn/{kind}" for kind in kinds if "vpnaas" in extensions]
        for collection in collections + (["log/logs"] if "logging" in extensions else []):
            for resource in self.find(collection):
                self.delete(collection, resource["id"])

    def delete_everything(self) -> None:
        self._delete_services()
        for router in self.find("routers"):
            self.delete_router(router)
        for floating_ip in self.find("floatingips"):
            self.delete("floatingips", floating_ip["id"])
        for port in self.find("ports"):
            if not port["device_owner"].startswith("network:"):
                self.delete("ports", port["id"])
        for collection in ("networks", "subnetpools", "address-scopes", "qos/policies"):
            for resource in self.find(collection):
                self.delete(collection, resource["id"])


def gateway_address(router: Resource, version: int = 4) -> str:
    addresses = (fixed["ip_address"] for fixed in router["external_gateway_info"]["external_fixed_ips"])
    return str(next(address for address in addresses if ipaddress.ip_address(address).version == version))


def upper_pool(cidr: str) -> Resource:
    """Fields that keep Neutron's random choices in the upper half of a /24, so a test can name the others."""
    prefix = ipaddress.ip_network(cidr)
    return {"allocation_pools": [{"start": str(prefix[128]), "end": str(prefix[-2])}]}
