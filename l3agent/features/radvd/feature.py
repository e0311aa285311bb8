"""Router advertisements on each IPv6 subnet of a router."""

from typing import Literal

from l3agent.config.settings import Settings, daemons_path, option
from l3agent.features.feature import Feature
from l3agent.model.router import Subnet
from l3agent.model.values import IP, Cidr, FeatureValue, Value
from l3agent.routers import interfaces
from l3agent.routers.component import RouterComponent
from l3agent.routers.interfaces import Devices
from l3agent.state.namespace import Namespace
from l3agent.state.network import DeviceName, Mtu


class RadvdSettings(Settings):
    confs_path: str = option(
        "DEFAULT", "$state_path/ra", "Where radvd's configs are.", daemons_path, name="ra_confs"
    )
    user: str = option("DEFAULT", "", "radvd's user. If empty, the agent's.", name="radvd_user")
    min_interval: int = option(
        "DEFAULT", 30, "Least seconds between router advertisements.", name="min_rtr_adv_interval", min=3
    )
    max_interval: int = option(
        "DEFAULT", 100, "Most seconds between router advertisements.", name="max_rtr_adv_interval", min=4
    )


class Prefix(Value, frozen=True):
    cidr: Cidr
    mode: Literal["slaac", "dhcpv6-stateless", "dhcpv6-stateful"] | None
    dns_servers: tuple[IP, ...] = ()


class RouterAdvertisement(Value, frozen=True):
    """Router advertisements on one device."""

    device: DeviceName
    mtu: Mtu | None
    prefixes: tuple[Prefix, ...]


class RouterAdvertisements(FeatureValue, frozen=True):
    each: tuple[RouterAdvertisement, ...]


def _dns_servers(subnet: Subnet) -> tuple[IP, ...]:
    servers = []
    for text in subnet.dns_nameservers:
        try:
            servers.append(IP(text))
        except ValueError:
            # Older servers accept host names here, which an advertisement cannot carry.
            continue
    return tuple(server for server in servers if server.version == 6)


def adverts(ports: Devices) -> tuple[RouterAdvertisement, ...]:
    found = []
    for device, port in ports.items():
        subnets = [s for s in port.subnets if s.cidr.version == 6 and not s.is_placeholder]
        prefixes = [Prefix(s.cidr.network, s.ipv6_ra_mode, _dns_servers(s)) for s in subnets]
        if prefixes and interfaces.carries_ipv6(port):
            found.append(
                RouterAdvertisement(device, port.mtu or None, tuple(sorted(prefixes, key=lambda p: p.cidr)))
            )
    return tuple(found)


class RadvdFeature(Feature[None]):
    name = "radvd"
    settings_classes = (RadvdSettings,)
    driver = "l3agent.features.radvd.driver:RadvdDriver"

    def is_on(self) -> bool:
        return True

    def extend(self, wanted: Namespace, component: RouterComponent, data: None) -> Namespace:
        # `snat-` has no guests.
        found = (
            adverts(interfaces.devices("qr", component.info.router.interfaces))
            if wanted.name.is_qrouter
            else ()
        )
        return wanted.with_state(RouterAdvertisements(found)) if found else wanted
