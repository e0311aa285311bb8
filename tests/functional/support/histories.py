"""Random changes to a cloud, as tenants and operators make them."""

from tests.functional.support.resources import Subnet, new_id


def arp_updates(before, now):
    """The methods and payloads that tell of the step between two results of `History.neighbours`."""
    for method, entries in (("del_arp_entry", before - now), ("add_arp_entry", now - before)):
        for router_id, subnet_id, ip, mac in sorted(entries):
            table = {"subnet_id": subnet_id, "ip_address": ip, "mac_address": mac}
            yield method, {"router_id": router_id, "arp_table": table}


class History:
    """Each step changes the scripted server, and returns the routers that a real one would notify about."""

    def __init__(self, neutron, host, random):
        self.neutron, self.host, self.random = neutron, host, random
        neutron.modes.update(elsewhere="dvr_snat", inland="dvr_no_external")
        self.externals = [
            neutron.network("203.0.113.0/24", "2001:db8:e::/64"),
            neutron.network("192.0.2.0/25"),
        ]
        self.scope = new_id()
        self.externals[1].scopes = {4: self.scope}
        self._subnets = iter(range(1, 250))
        self.steps = [getattr(self, name) for name in dir(self) if name.startswith("change_")]

    def step(self):
        if len(self.neutron.routers) < 2 or self.random.random() < 0.05:
            return self.create()
        router, change = self.random.choice(self.neutron.routers), self.random.choice(self.steps)
        self.last = change.__name__
        concerned = change(router)
        return [router] if concerned is None else concerned

    def create(self):
        self.last = "create"
        external = self.random.choice(self.externals)
        router = self.neutron.router(external, hosts=[self.host], distributed=self.random.random() < 0.7)
        self.change_interface_added(router)
        self.change_floating_ip_added(router)
        return [router]

    def neighbours(self):
        return {
            (router.id, subnet.id, ip, port.mac)
            for router in self.neutron.routers
            for port in self._guests(router)
            if port.host
            for ip, subnet in port.fixed_ips.items()
        }

    def _guests(self, router):
        return [port for port in self.neutron.ports if port.network in router.networks]

    def _place(self):
        return self.random.choice([self.host, self.host, self.host, "elsewhere", "inland", None])

    def change_existence(self, router):
        self.neutron.routers.remove(router)

    def change_admin_state(self, router):
        router.admin_state_up = not router.admin_state_up or self.random.random() < 0.5

    def change_kind(self, router):
        router.distributed = not router.distributed

    def change_host(self, router):
        router.hosts = ["elsewhere" if router.hosts == [self.host] else self.host]

    def change_snat(self, router):
        router.enable_snat = not router.enable_snat

    def change_gateway(self, router):
        router.floating_ips.clear()
        router.set_gateway(self.random.choice([*self.externals, None]))

    def change_interface_added(self, router):
        number = next(self._subnets)
        subnets = [f"10.1.{number}.0/24", f"2001:db8:{number}::/64"][: self.random.choice([1, 1, 2])]
        network = self.neutron.network(*subnets, scopes=self.random.choice([{}, {4: self.scope}]))
        router.add_interface(network)
        self.neutron.port(network, self._place())

    def change_interface_removed(self, router):
        if router.interfaces:
            network = self.random.choice(router.interfaces).network
            router.floating_ips = [
                ip for ip in router.floating_ips if not ip.port or ip.port.network is not network
            ]
            router.remove_interface(network)

    def change_floating_ip_added(self, router):
        free = [
            port for port in self._guests(router) if all(ip.port is not port for ip in router.floating_ips)
        ]
        if free and router.gateway:
            ip = router.add_floating_ip(self.random.choice(free))
            ip.qos_policy_id = self.random.choice([None, self.neutron.qos_policy(egress=1000)])

    def change_floating_ip_removed(self, router):
        if router.floating_ips:
            router.floating_ips.remove(self.random.choice(router.floating_ips))

    def change_floating_ip_moved(self, router):
        """To another router on the same external network."""
        others = [
            other
            for other in self.neutron.routers
            if other is not router and other.gateway and router.gateway
            if other.gateway.network is router.gateway.network
        ]
        free = [
            (other, port)
            for other in others
            for port in self._guests(other)
            if all(ip.port is not port for ip in other.floating_ips)
        ]
        movable = [ip for ip in router.floating_ips if ip.port]
        if not (free and movable):
            return []
        ip = self.random.choice(movable)
        other, ip.port = self.random.choice(free)
        router.floating_ips.remove(ip)
        other.floating_ips.append(ip)
        return [router, other]

    def change_forwarding(self, router):
        if router.gateway and self._guests(router):
            target = self.random.choice(self._guests(router)).ipv4
            self.neutron.forward(
                router.add_floating_ip(), "tcp", self.random.choice([22, "80:90"]), target, 8080
            )

    def change_guest_added(self, router):
        if router.interfaces:
            self.neutron.port(self.random.choice(router.interfaces).network, self._place())

    def change_guest_moved(self, router):
        if guests := self._guests(router):
            port = self.random.choice(guests)
            port.host = self._place()
            port.migrating_to = self.random.choice([None, self.host]) if port.host == "elsewhere" else None

    def change_routes(self, router):
        hops = [port.ipv4 for port in self._guests(router)]
        hops += [router.gateway.network.subnets[0].first] if router.gateway else []
        chosen = self.random.sample(hops, min(len(hops), self.random.randrange(4)))
        router.routes = [(self.random.choice(["10.9.0.0/24", "0.0.0.0/0"]), hop) for hop in chosen]

    def change_mtu(self, router):
        ports = [*router.interfaces, *filter(None, [router.gateway])]
        if ports:
            self.random.choice(ports).network.mtu = self.random.choice([1200, 1400, 1500])
        return self.neutron.routers

    def change_external_subnets(self, _):
        network = self.random.choice(self.externals)
        first = network.subnets[0]
        first.gateway_ip = self.random.choice([first.first, None, "198.51.100.1"])
        network.subnets.append(Subnet(f"198.18.{next(self._subnets)}.0/24"))
        return self.neutron.routers

    def change_agent_gateway(self, _):
        self.neutron.agent_gateways.clear()
        return self.neutron.routers
