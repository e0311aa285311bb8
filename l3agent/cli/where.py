"""`l3agent where`: the router, project, VM and host of an address."""

import functools
from collections.abc import Iterator
from typing import Any

import msgspec
from neutron_lib import constants

from l3agent.cli import arguments as cloud
from l3agent.cli import output
from l3agent.cli.arguments import address, new_parser
from l3agent.cli.invocation import ControlClient
from l3agent.cli.schedule import Resource, mode
from l3agent.model import agent_modes
from l3agent.model.router import AddressKind, VmPort, Whereabouts

_OWN_PORTS: dict[str, AddressKind] = {
    constants.DEVICE_OWNER_ROUTER_GW: "gateway",
    constants.DEVICE_OWNER_ROUTER_HA_INTF: "interface",
    **dict.fromkeys(constants.ROUTER_INTERFACE_OWNERS_SNAT, "interface"),
}
_DESCRIPTION = """Find the router, project, VM port and serving host of a floating, gateway or fixed address.
It asks this host's agent, or with --cloud or --os-cloud the whole cloud.

Exit status: 0 found, 1 not found, 2 trouble."""


def _vm_port(port: Resource) -> VmPort:
    values = (
        port.name,
        port.project_id,
        port.device_id,
        port.device_owner,
        port.binding_host_id,
        port.created_at,
    )
    return VmPort(port.id, *(value or None for value in values))


class _Search:
    def __init__(self, network: Any, address: str) -> None:
        self._network, self._address = network, address
        self._router = functools.cache(network.find_router)
        self.notes: list[str] = []

    def _has_fip_namespaces(self, host: str | None) -> bool:
        agents = self._network.agents(agent_type="L3 agent", host=host) if host else ()
        return any(agent_modes.has_fip_namespaces(mode(agent)) for agent in agents)

    def _gateway_host(self, router: Resource) -> str | None:
        agents = self._network.routers_hosting_l3_agents(router)
        hosts = sorted(agent.host for agent in agents if not router.is_ha or agent.ha_state == "active")
        if len(hosts) != 1:
            self.notes.append(f"router {router.id} is served by {' and '.join(hosts) or 'no host'}")
        return hosts[0] if len(hosts) == 1 else None

    def _match(
        self, kind: AddressKind, router_id: str | None, port: Resource = None, ip: Resource = None
    ) -> Whereabouts:
        """`port` is the VM's, and `ip` its floating IP."""
        # A port can claim a router that does not exist.
        router, host = self._router(router_id) if router_id else None, None
        if router:
            is_distributed = ip and port and router.is_distributed
            is_on_vms_host = is_distributed and self._has_fip_namespaces(port.binding_host_id)
            host = port.binding_host_id if is_on_vms_host else self._gateway_host(router)
        owner = router or ip or port
        return Whereabouts(
            self._address,
            kind,
            router.id if router else None,
            router.name if router else None,
            owner.project_id if owner else None,
            host,
            self._address if kind == "fixed" else ip.fixed_ip_address if ip else None,
            ip.floating_ip_address if ip and ip.fixed_ip_address else None,
            _vm_port(port) if port else None,
        )

    def _of_vm(self, port: Resource) -> Iterator[Whereabouts]:
        subnets = {fixed["subnet_id"] for fixed in port.fixed_ips if fixed["ip_address"] == self._address}
        interfaces = self._network.ports(
            network_id=port.network_id, device_owner=list(constants.ROUTER_INTERFACE_OWNERS)
        )
        routers = {
            each.device_id for each in interfaces if any(f["subnet_id"] in subnets for f in each.fixed_ips)
        }
        floating = {
            ip.router_id: ip for ip in self._network.ips(port_id=port.id, fixed_ip_address=self._address)
        }
        for router_id in sorted(routers) or [None]:
            yield self._match("fixed", router_id, port, floating.get(router_id))

    def matches(self, **port_filters: object) -> Iterator[Whereabouts]:
        for ip in self._network.ips(floating_ip_address=self._address) if ":" not in self._address else ():
            port = self._network.find_port(ip.port_id) if ip.port_id else None
            yield self._match(
                "forwarding" if ip.router_id and not port else "floating", ip.router_id, port, ip
            )
        for port in self._network.ports(fixed_ips=f"ip_address={self._address}", **port_filters):
            if port.device_owner in _OWN_PORTS:
                yield self._match(_OWN_PORTS[port.device_owner], port.device_id)
            elif port.device_owner == constants.DEVICE_OWNER_AGENT_GW:
                yield Whereabouts(self._address, "agent gateway", None, None, None, port.binding_host_id)
            elif port.device_owner != constants.DEVICE_OWNER_FLOATINGIP:
                yield from self._of_vm(port)


def find_in_cloud(network: Any, address: str, **port_filters: object) -> dict[str, Any]:
    search = _Search(network, address)
    return {
        "matches": msgspec.to_builtins(list(search.matches(**port_filters))),
        "notes": list(dict.fromkeys(search.notes)),
    }


def _ask_the_cloud(name: str | None, address: str) -> dict[str, Any]:
    """Credentials that see a part of the cloud may find an address, and cannot show that nobody has it."""
    with cloud.connect(name, may_be_partial=True) as connection:
        partial = cloud.partial_view(connection)
        try:
            answer = find_in_cloud(connection.network, address)
        except Exception as error:
            raise partial or error from None
    if partial and not answer["matches"]:
        raise partial
    answer["notes"] += [f"there may be more: this command {partial.cause}"] if partial else []
    return answer


def _row(match: dict[str, Any]) -> tuple[object, ...]:
    port = match["port"] or {}
    other = match["floating_address"] if match["kind"] == "fixed" else match["fixed_address"]
    router = (match["router_id"] or "")[:8], (match["router_name"] or "")[:40]
    vm = port.get("id"), port.get("device_id"), port.get("host")
    return match["kind"], *router, match["project_id"], match["host"], other, *vm


def main(argv: list[str]) -> int:
    parser = new_parser("where", _DESCRIPTION, "l3agent where 203.0.113.11 --os-cloud admin")
    parser.add_argument("address", metavar="ADDRESS", type=address, help="an IPv4 or IPv6 address")
    parser.add_argument(
        "--os-cloud",
        metavar="NAME",
        nargs="?",
        const="",
        help="an entry of clouds.yaml; without a name, use OS_*",
    )
    parser.add_argument("--cloud", action="store_true", help="the same as --os-cloud without a name")
    arguments = parser.parse_args(argv)

    if is_local := arguments.os_cloud is None and not arguments.cloud:
        answer = ControlClient(arguments.config).ask("where", address=arguments.address)
    else:
        answer = _ask_the_cloud(arguments.os_cloud or None, arguments.address)
    if arguments.json:
        output.print_json(answer)
    elif answer["matches"]:
        headings = ("KIND", "ROUTER", "NAME", "PROJECT", "HOST", "TRANSLATES TO", "PORT", "VM", "VM'S HOST")
        output.print_table(headings, map(_row, answer["matches"]))
        output.print_labelled("this host has a route to announce for", answer.get("announced", ()))
    elif is_local:
        print(f"no router on this host has {arguments.address}; --cloud asks the whole cloud")
    else:
        print(f"no port or floating IP has {arguments.address}")
    output.print_labelled("note:", () if arguments.json else answer["notes"])
    return int(not answer["matches"])
