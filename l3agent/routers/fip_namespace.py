"""The `fip-` namespace that all distributed components on one external network share."""

from l3agent.model.host import HostSettings
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.router import Port
from l3agent.routers import interfaces, nat
from l3agent.state.namespace import Namespace
from l3agent.state.network import EXIT_TABLE, Layout


def namespace(agent_gateway: Port, host: HostSettings) -> Namespace:
    """The common part. Each router's own rules and routes there are in its `FipLink`."""
    ports = interfaces.devices("fg", [agent_gateway])
    (device,) = ports
    sysctls = interfaces.sysctls(ports) | {
        "net/ipv4/ip_nonlocal_bind": 1,
        f"net/ipv4/conf/{device}/proxy_arp": 1,
        f"net/ipv4/neigh/{device}/proxy_delay": 1,
        "net/ipv6/conf/all/proxy_ndp": 0,
    }
    if interfaces.carries_ipv6(agent_gateway):
        sysctls[f"net/ipv6/conf/{device}/proxy_ndp"] = 0
    return Namespace(
        name=NamespaceId.fip(agent_gateway.network_id),
        component=None,
        ports=interfaces.plugs(ports),
        sysctls=tuple(sysctls.items()),
        layout=Layout(
            tuple(interfaces.addresses(ports)),
            interfaces.merge_routes(
                ports,
                interfaces.on_link_routes(device, agent_gateway, host),
                interfaces.default_routes(device, agent_gateway, host, EXIT_TABLE),
            ),
            tuple(interfaces.own_exit_rules(interfaces.gateways(agent_gateway, host))),
        ),
        nat=nat.for_floating(),
    )
