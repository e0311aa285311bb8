"""Virtual machines: network namespaces on bound ports."""

import ipaddress
from pathlib import Path

from lab.api import Api, Resource
from lab.hosts import Host
from lab.namespaces import Netns
from lab.waiting import wait_equal

MTU = 1450


def _tap(port: Resource) -> str:
    return f"tap{port['id'][:11]}"


class Vm(Netns):
    """IPv4 is configured statically, as no DHCP agent runs; IPv6 is left to SLAAC."""

    def __init__(self, api: Api, port: Resource, host: Host) -> None:
        super().__init__(Path("/run/netns", f"vm-{port['id']}"))
        self.api = api
        self.port = port
        self.host = host
        self.id: str = port["id"]
        self.tap = _tap(port)

    def _address(self, version: int) -> str:
        addresses = (fixed["ip_address"] for fixed in self.port["fixed_ips"])
        return str(next(each for each in addresses if ipaddress.ip_address(each).version == version))

    @property
    def ipv4(self) -> str:
        return self._address(4)

    @property
    def ipv6(self) -> str:
        return self._address(6)

    def boot(self, mtu: int = MTU) -> None:
        Netns.create(self.path.name)
        self.sysctl({"net/ipv6/conf/default/accept_dad": 0, "net/ipv6/conf/default/addr_gen_mode": 0})
        # Routers that come late are found without waiting for their next unsolicited advert.
        self.sysctl({"net/ipv6/conf/default/router_solicitation_max_interval": 4})
        self.attach(self.port, "eth0", mtu)

    def attach(self, port: Resource, device: str, mtu: int = MTU) -> None:
        """Add a NIC for a port that is bound to this host. The first has the default route."""
        self.ip(
            f"link add {device} address {port['mac_address']} mtu {mtu} type veth"
            f" peer name {_tap(port)} netns {self.host.pid}",
            f"link set {device} up",
        )
        self.run("ethtool", "-K", device, "tx", "off")
        for fixed in port["fixed_ips"]:
            if ":" not in fixed["ip_address"]:
                subnet = self.api.show("subnets", fixed["subnet_id"])
                self.ip(f"address add {fixed['ip_address']}/{subnet['cidr'].split('/')[1]} dev {device}")
                if subnet["gateway_ip"] and port["id"] == self.id:
                    self.ip(f"route replace default via {subnet['gateway_ip']}")
        self.plug(port)

    def detach(self, port: Resource) -> None:
        self.host.vsctl(f"--if-exists del-port {_tap(port)}")
        self.host.netns.ip(f"link delete {_tap(port)}")

    def plug(self, port: Resource) -> None:
        tap = _tap(port)
        self.host.silence(tap)
        self.host.netns.ip(f"link set {tap} up")
        self.host.vsctl(
            f"add-port br-int {tap} -- set Interface {tap} external_ids:iface-id={port['id']}"
            f" external_ids:attached-mac={port['mac_address']} external_ids:iface-status=active"
        )

    def wait_active(self) -> None:
        wait_equal("ACTIVE", lambda: self.api.show("ports", self.id)["status"], f"port {self.port['name']}")

    def prepare_migration(self, destination: Host) -> None:
        """Announce a live migration, as Nova does before it copies the memory."""
        self.api.update("ports", self.id, **{"binding:profile": {"migrating_to": destination.name}})

    def finish_migration(self, destination: Host) -> None:
        self.host.vsctl(f"del-port {self.tap}")
        self.host.netns.ip(f"link set {self.tap} netns {destination.pid}")
        self.host = destination
        self.plug(self.port)
        self.api.update("ports", self.id, **{"binding:host_id": destination.name, "binding:profile": {}})

    def power_off(self) -> None:
        if self.path.exists():
            self.detach(self.port)
            super().delete()

    def delete(self) -> None:
        self.power_off()
        self.api.delete("ports", self.id)
