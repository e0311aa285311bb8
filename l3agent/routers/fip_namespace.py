"""The `fip-` namespace that all distributed components on one external network share."""

from l3agent.model.router import Port
from l3agent.model.router_info import HostSettings
from l3agent.routers import interfaces, nat
from l3agent.state.namespace import Namespace
from l3agent.state.network import Layout


def namespace(agent_gateway: Port, host: HostSettings) -> Namespace:
    """The common part. Each router's own rules and routes there are in its `Uplink`."""
    ports = interfaces.devices("fg", [agent_gateway])
    (device,) = ports
    sysctls = interfaces.sysctls(ports) | {
        "net/ipv4/ip_nonlocal_bind": 1,
        f"net/ipv4/conf/{device}/proxy_arp": 1,
        f"net/ipv4/neigh/{device}/proxy_delay": 1,
    }
    if interfaces.carries_ipv6(agent_gateway):
        proxies = int("ndp_proxy" in host.extensions)
        sysctls |= {"net/ipv6/conf/all/proxy_ndp": proxies, f"net/ipv6/conf/{device}/proxy_ndp": proxies}
    return Namespace(
        name=f"fip-{agent_gateway.network_id}",
        flavour="floating",
        ports=interfaces.plugs(ports),
        sysctls=tuple(sysctls.items()),
        layout=Layout(
            tuple(interfaces.addresses(ports)),
            interfaces.merge_routes(ports, interfaces.on_link_routes(device, agent_gateway, host)),
        ),
        firewall=nat.for_floating(),
    )
