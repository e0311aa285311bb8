"""Virtual machines: network namespaces on bound ports."""

import ipaddress
from pathlib import Path

from lab.api import Api, Resource
from lab.hosts import Host
from lab.namespaces import Netns
from lab.waiting import wait_equal


class Vm(Netns):
    """IPv4 is configured statically, as no DHCP agent runs; IPv6 is left to SLAAC."""

    def __init__(self, api: Api, port: Resource, host: Host) -> None:
        super().__init__(Path("/run/netns", f"vm-{port['id']}"))
        self.api = api
        self.port = port
        self.host = host
        self.id: str = port["id"]
        self.tap = f"tap{self.id[:11]}"

    def _address(self, version: int) -> str:
        addresses = (fixed["ip_address"] for fixed in self.port["fixed_ips"])
        return str(next(each for each in addresses if ipaddress.ip_address(each).version == version))

    @property
    def ipv4(self) -> str:
        return self._address(4)

    @property
    def ipv6(self) -> str:
        return self._address(6)

    def boot(self) -> None:
        Netns.create(self.path.name)
        self.sysctl({"net/ipv6/conf/default/accept_dad": 0, "net/ipv6/conf/default/addr_gen_mode": 0})
        # Routers that come late are found without waiting for their next unsolicited advert.
        self.sysctl({"net/ipv6/conf/default/router_solicitation_max_interval": 4})
        self.ip(
            f"link add eth0 address {self.port['mac_address']} mtu 1450 type veth"
            f" peer name {self.tap} netns {self.host.pid}",
            "link set eth0 up",
        )
        self.run("ethtool", "-K", "eth0", "tx", "off")
        for fixed in self.port["fixed_ips"]:
            if ":" not in fixed["ip_address"]:
                subnet = self.api.show("subnets", fixed["subnet_id"])
                self.ip(f"address add {fixed['ip_address']}/{subnet['cidr'].split('/')[1]} dev eth0")
                if subnet["gateway_ip"]:
                    self.ip(f"route replace default via {subnet['gateway_ip']}")
        self._plug()

    def _plug(self) -> None:
        self.host.silence(self.tap)
        self.host.netns.ip(f"link set {self.tap} up")
        self.host.vsctl(
            f"add-port br-int {self.tap} -- set Interface {self.tap} external_ids:iface-id={self.id}"
            f" external_ids:attached-mac={self.port['mac_address']} external_ids:iface-status=active"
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
        self._plug()
        self.api.update("ports", self.id, **{"binding:host_id": destination.name, "binding:profile": {}})

    def power_off(self) -> None:
        if self.path.exists():
            self.host.vsctl(f"--if-exists del-port {self.tap}")
            self.ip("link delete eth0")
            super().delete()

    def delete(self) -> None:
        self.power_off()
        self.api.delete("ports", self.id)
