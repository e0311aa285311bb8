"""The `fip-` namespace that all distributed components on one external network share."""

from l3agent.dataplane.wanted.namespace import Namespace
from l3agent.dataplane.wanted.network import Layout
from l3agent.model.facts import Host
from l3agent.model.router import Port
from l3agent.routers import firewall, pieces


def namespace(agent_gateway: Port, host: Host) -> Namespace:
    """The common part. Each router's own rules and routes there are in its `Uplink`."""
    ports = pieces.devices("fg", [agent_gateway])
    (device,) = ports
    sysctls = pieces.sysctls(ports) | {
        "net/ipv4/ip_nonlocal_bind": 1,
        f"net/ipv4/conf/{device}/proxy_arp": 1,
        f"net/ipv4/neigh/{device}/proxy_delay": 1,
    }
    if pieces.carries_ipv6(agent_gateway):
        proxies = int("ndp_proxy" in host.extensions)
        sysctls |= {"net/ipv6/conf/all/proxy_ndp": proxies, f"net/ipv6/conf/{device}/proxy_ndp": proxies}
    return Namespace(
        name=f"fip-{agent_gateway.network_id}",
        flavour="floating",
        ports=pieces.plugs(ports),
        sysctls=tuple(sysctls.items()),
        layout=Layout(
            tuple(pieces.addresses(ports)),
            pieces.merge_routes(ports, pieces.on_link_routes(device, agent_gateway, host)),
        ),
        firewall=firewall.for_floating(),
    )
