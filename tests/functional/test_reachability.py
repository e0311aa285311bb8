"""Who reaches whom, and under which address: two random tenants on one external network, against a model.

The model knows nothing of namespaces or rules. It is what the manual promises.
"""

import dataclasses
import ipaddress
import os
import random

from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.flows import matrix
from tests.functional.support.resources import new_id
from tests.functional.support.services import rule
from tests.tiers import release

PUBLIC, PRIVATE = new_id(), new_id()
PORTS, FORWARDED_PORT = (7000, 7001), 100
OPTIONS = {
    "agent": {"extensions": "port_forwarding,fwaas_v2"},
    "l3agent": {"ha_vrrp_fast_advert_int": 0.1},
}


def version(address):
    return ipaddress.ip_address(address).version


def within(address, prefix):
    return ipaddress.ip_address(address) in ipaddress.ip_network(prefix)


@dataclasses.dataclass(eq=False)
class Vm:
    name: str
    guest: object
    router: object
    scope: str | None
    # The firewall group on its network's interface.
    group: dict | None
    floating: str | None = None
    # The address whose FORWARDED_PORT leads to its first port.
    forwarded: str | None = None

    def address(self, family):
        return next((address for address in self.guest.port.fixed_ips if version(address) == family), None)

    def lets(self, direction, source, port):
        if not self.group:
            return True
        for each in self.group[f"{direction}_rule_list"] if self.group["admin_state_up"] else ():
            if (
                each["ip_version"] == version(source)
                and each["destination_port"] in (None, str(port))
                and (not each["source_ip_address"] or within(source, each["source_ip_address"]))
            ):
                return each["action"] == "allow"
        return False


@dataclasses.dataclass
class Model:
    external: object
    upstream: object
    vms: list

    @property
    def scope(self):
        return self.external.scopes[4]

    def public_source(self, vm, family):
        """The address under which a VM's packet leaves its router, if it does."""
        is_routed = vm.scope == self.scope
        if family == 4 and vm.floating:
            return vm.floating
        if family == 4 and vm.router.enable_snat and not (is_routed and self.scope):
            return vm.router.gateway.ipv4
        return vm.address(family) if is_routed else None

    def is_named(self, router, source):
        """Whether the router's owner has made the source a next hop, or put it behind one."""
        is_neighbour = within(source, self.external.subnets[0].cidr)
        return any(source == via or (within(source, to) and not is_neighbour) for to, via in router.routes)

    def from_outside(self, source, destination, port):
        """The VM and the port at which a packet from the external network arrives, if it does."""
        for vm in self.vms:
            is_routed = vm.scope == self.scope
            if destination == vm.forwarded and port == FORWARDED_PORT:
                may, port = is_routed, PORTS[0]
            elif destination == vm.address(version(destination)):
                is_private = version(destination) == 4 and vm.router.enable_snat and not self.scope
                may = is_routed and (not is_private or self.is_named(vm.router, source))
            elif destination == vm.floating:
                may = True
            else:
                continue
            return (vm.name, port) if may and vm.lets("ingress", source, port) else None
        return ("outside", port) if destination in FAR.values() else None

    def east_west(self, vm, other, family, port):
        # A floating IP joins its VM to the external scope, but only where it is translated.
        through_snat = vm.router.distributed and (vm.group or other.group)
        joins = family == 4 and vm.floating and other.scope == self.scope and not through_snat
        may = (vm.scope == other.scope or joins) and other.lets("ingress", vm.address(family), port)
        return (other.name, port) if may else None

    def arrival(self, sender, destination, port):
        """As `matrix` words it."""
        family = version(destination)
        vm = next((vm for vm in self.vms if vm.name == sender), None)
        source = vm.address(family) if vm else self.upstream.port.address(family)
        if vm is None:
            place = self.from_outside(source, destination, port)
        elif not source or not vm.lets("egress", source, port):
            place = None
        elif other := next(
            (o for o in self.vms if o.router is vm.router and o.address(family) == destination), None
        ):
            place = self.east_west(vm, other, family, port)
        else:
            source = self.public_source(vm, family)
            next_hop = next((via for to, via in vm.router.routes if within(destination, to)), None)
            is_relayed = destination in FAR.values() and next_hop not in (None, *self.upstream.port.fixed_ips)
            place = source and not is_relayed and self.from_outside(source, destination, port)
        return "{}:{} from {}".format(*place, source) if place else None

    def is_asked(self, sender, destination):
        """A packet to oneself, or to a public address of one's own router, is for other tests."""
        vm = next((vm for vm in self.vms if vm.name == sender), None)
        if vm is None:
            return destination not in FAR.values()
        own = (address for o in self.vms if o.router is vm.router for address in (o.floating, o.forwarded))
        return destination not in (*vm.guest.port.fixed_ips, *own)


class ReachabilityTest(CloudTestCase):
    """One test for each seed. The first few are in the gate."""

    def rules(self, chance):
        def one():
            family = chance.choice([4, 4, 6])
            prefixes = ["10.0.0.0/8", "203.0.113.0/24"] if family == 4 else ["2001:db8:e::/64"]
            action, port = chance.choice(["allow", "allow", "deny"]), chance.choice([None, None, *PORTS])
            return rule(action, "udp", port, family, source_ip_address=chance.choice([None, None, *prefixes]))

        return [one() for _ in range(chance.randrange(5))]

    def tenant(self, chance, number, external, net, computes):
        """A router with two networks, and a VM on each."""
        cloud, networks = self.cloud, []
        for index in (1, 2):
            scope = chance.choice([external.scopes[4]] * 4 + [None, PUBLIC, PRIVATE])
            prefixes = [f"10.{number}.{index}.0/24", f"2001:db8:{number}:{index}::/64"]
            networks.append(cloud.network(*prefixes[: chance.choice([1, 2, 2])], scopes={4: scope, 6: scope}))
        kind = {"distributed": chance.random() < 0.5, "ha": chance.random() < 0.3}
        router = cloud.router(external, *networks, hosts=[net], enable_snat=chance.random() < 0.8, **kind)
        for index, port in enumerate(router.interfaces):
            group = None
            if chance.random() < 0.35:
                state = {"admin_state_up": chance.random() < 0.9}
                group = self.neutron.firewall_group([port], self.rules(chance), self.rules(chance), **state)
            guest = cloud.vm(port.network, chance.choice(computes))
            vm = Vm(f"vm{number}{index}", guest, router, port.network.scopes[4], group)
            if (luck := chance.random()) < 0.35:
                vm.floating = router.add_floating_ip(guest).address
            elif luck < 0.6:
                holder = router.add_floating_ip()
                self.neutron.forward(holder, "udp", FORWARDED_PORT, guest.ipv4, PORTS[0])
                vm.forwarded = holder.address
            yield vm

    def build(self, chance):
        cloud, scope = self.cloud, chance.choice([None, None, PUBLIC])
        net = cloud.host("net1", **OPTIONS)
        computes = [cloud.host(name, "dvr", **OPTIONS) for name in ("cmp1", "cmp2")]
        external = cloud.network("203.0.113.0/24", "2001:db8:e::/64", scopes={4: scope, 6: scope})
        vms = [vm for number in (1, 2) for vm in self.tenant(chance, number, external, net, computes)]
        upstream = cloud.outside(external)
        upstream.sysctl({"net/ipv4/ip_forward": 1, "net/ipv6/conf/all/forwarding": 1})
        for router, other in (self.neutron.routers, self.neutron.routers[::-1]):
            subnets = [subnet for port in other.interfaces for subnet in port.network.subnets]
            routes = [(subnet.cidr, other.gateway.address(subnet.version)) for subnet in subnets]
            upstream.ip(*(f"route add {to} via {via}" for to, via in routes))
            for family, far in FAR.items():
                via = chance.choice([other.gateway, upstream.port]).address(family)
                routes.append((str(ipaddress.ip_network(far)), via))
            router.routes = [route for route in routes if chance.random() < 0.3]
        cloud.apply()
        for router in self.neutron.routers:
            edge = net.namespace(router.edge)
            wait_for(lambda r=router, e=edge: set(r.gateway.fixed_ips) <= e.addresses(), "the promotion")
        return Model(external, upstream, vms)

    def play(self, seed):
        model = self.build(random.Random(seed))
        guests = {vm.name: vm.guest for vm in model.vms} | {"outside": model.upstream}
        addresses = [
            *FAR.values(),
            *(a for vm in model.vms for a in (*vm.guest.port.fixed_ips, vm.floating) if a),
        ]
        destinations = [(address, "udp", port) for address in addresses for port in PORTS]
        destinations += [(vm.forwarded, "udp", FORWARDED_PORT) for vm in model.vms if vm.forwarded]
        expected = {
            (name, address, protocol, port): model.arrival(name, address, port)
            for name in guests
            for address, protocol, port in destinations
            if model.is_asked(name, address)
        }

        def missing():
            """The first rounds also fill the neighbour caches. What must not arrive fails any round."""
            seen = {probe: place for probe, (place, _) in matrix(guests, PORTS, destinations).items()}
            wrong = {p: seen[p] for p in expected if seen[p] not in (None, expected[p])}
            self.assertEqual({}, wrong, "these arrived, and must not")
            return {probe: place for probe, place in expected.items() if seen[probe] != place}

        wait_equal({}, missing, "all that may arrive", 30)
        self.assertEqual({}, missing())


for _seed in range(int(os.environ.get("L3AGENT_REACHABILITY_SEEDS", 40))):

    def _test(self, seed=_seed):
        self.play(seed)

    _test.__name__ = f"test_seed_{_seed}"
    setattr(ReachabilityTest, _test.__name__, _test if _seed < 8 else release(_test))
