"""Tenants' input and Neutron's early messages, against the real server. These tests join those of routing."""

import contextlib
import os
import random

from lab import probes
from lab.api import ApiError
from lab.waiting import wait_equal, wait_for
from tests.fullstack.tenants import wait_paths, wait_working
from tests.functional.support.oddities import Oddities

# The part `races` asks for the full counts.
CALLS, MIGRATIONS = map(int, os.environ.get("L3AGENT_REPEATS", "3 2").split())
# Well under the resync interval, which would hide a change that was missed.
SOON = 60


class TenantsInput:
    """For a class with `external`, and the tenants `legacy` and `dvr`."""

    def routes_on(self, tenant):
        """What each of the router's namespaces has."""
        names = (f"qrouter-{tenant.id}", f"snat-{tenant.id}")
        places = [
            host.namespace(name) for host in self.lab.hosts for name in names if name in host.namespaces()
        ]
        return {frozenset(r["dst"] for r in place.show("route show root 172.16.0.0/12")) for place in places}

    def test_each_added_or_removed_route_takes_effect(self):
        routes = [{"destination": f"172.16.{n}.0/24", "nexthop": self.dvr.inner.ipv4} for n in range(CALLS)]
        have = set()
        # Neutron turns it on at any update that does not name it.
        self.addCleanup(self.api.update, "routers", self.dvr.id, enable_ndp_proxy=False)
        for action, batches in (("add", [[route] for route in routes]), ("remove", [routes])):
            for batch in batches:
                self.api.request(
                    "PUT", f"routers/{self.dvr.id}/{action}_extraroutes", {"router": {"routes": batch}}
                )
                have ^= {route["destination"] for route in batch}
                wait_equal({frozenset(have)}, lambda: self.routes_on(self.dvr), "the routes", SOON)

    def test_each_deleted_port_takes_its_forwarding_along(self):
        tenant, address = self.legacy, self.api.floating_ip(self.external)
        self.addCleanup(self.api.delete, "floatingips", address["id"])
        (host,) = tenant.members()

        def forwarded():
            table = host.namespace(tenant.edge).run("nft", "list table inet l3agent")
            return f"{address['floating_ip_address']} . " in table

        for _ in range(CALLS):
            port = self.api.create("ports", network_id=tenant.networks[0]["id"])
            self.api.create(
                f"floatingips/{address['id']}/port_forwardings",
                protocol="tcp",
                external_port=22,
                internal_port=22,
                internal_port_id=port["id"],
                internal_ip_address=port["fixed_ips"][0]["ip_address"],
            )
            wait_for(forwarded, "the forwarding", SOON)
            self.api.delete("ports", port["id"])
            wait_for(lambda: not forwarded(), "the forwarding to go", SOON)

    def test_migrations_leave_one_gateway_port_on_each_host(self):
        vm, hosts = self.dvr.public, [self.lab.host("cmp2"), self.lab.host("cmp1")]
        for number in range(MIGRATIONS):
            vm.prepare_migration(hosts[number % 2])
            vm.finish_migration(hosts[number % 2])
            # No hypervisor announces this VM, so the switches find it only when it sends.
            wait_paths(
                {name: self.dvr.paths()[name] for name in ("floating IP out", "floating IP in")}, "the VM"
            )
        ports = self.api.find("ports", device_owner="network:floatingip_agent_gateway")
        holders = sorted(port["binding:host_id"] for port in ports)
        self.assertEqual(sorted({"cmp1", "cmp2", *holders}), holders)

    def test_odd_objects_that_the_api_accepts_stop_nothing(self):
        tenant, odd, api = self.dvr, Oddities(random.Random(self.plugin)), self.api

        def attempt(call, *arguments, **fields):
            with contextlib.suppress(ApiError):
                return call(*arguments, **fields)

        network = api.network("odd")
        subnets = [f"10.{tenant.number}.0.0/24", f"2001:db8:{tenant.number}::/64"]
        for cidr in ["224.9.0.0/24", odd.subnets()[0]]:
            subnet = attempt(api.subnet, network, cidr, enable_dhcp=False)
            if subnet and attempt(api.add_interface, tenant.router, subnet_id=subnet["id"]):
                self.addCleanup(api.remove_interface, tenant.router, subnet_id=subnet["id"])
                subnets.append(cidr)
        own = {
            ip["ip_address"] for port in api.find("ports", device_id=tenant.id) for ip in port["fixed_ips"]
        }
        routes = [{"destination": "172.20.0.0/255.255.0.0", "nexthop": tenant.inner.ipv4}]
        routes += odd.routes(subnets, own)[:29]
        self.addCleanup(api.update, "routers", tenant.id, routes=[], enable_ndp_proxy=False)
        api.update("routers", tenant.id, routes=routes, enable_ndp_proxy=False)
        self.addCleanup(api.update, "ports", tenant.inner.id, allowed_address_pairs=[])
        pairs = []
        for pair in odd.address_pairs():
            if attempt(api.update, "ports", tenant.inner.id, allowed_address_pairs=[*pairs, pair]):
                pairs.append(pair)

        collection, rule = tenant.forward("udp", "3000:3003", "9000:9003")
        self.addCleanup(api.delete, collection, rule)
        api.update(collection, rule, external_port_range="3000:3001")
        path = (self.lab.outside, tenant.inner, tenant.forwarding_ip["floating_ip_address"])
        wait_for(lambda: probes.udp_source(*path, 3001, 9001), "the shortened range")
        for item in odd.forwardings()[:3]:
            attempt(api.update, collection, rule, **item)

        wait_equal({frozenset({"172.20.0.0/16"})}, lambda: self.routes_on(tenant), "the route with a netmask")
        for host in map(self.lab.host, self.hosts):
            host.wait_ready()
        wait_working(tenant)
