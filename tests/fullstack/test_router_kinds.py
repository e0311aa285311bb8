"""Legacy, HA, DVR and DVR HA routers side by side, and the changes from each kind to each other."""

import contextlib
import functools
import os

from lab import config, metadata, probes
from lab.waiting import BUSY_SERVER_DEADLINE, wait_equal
from tests.fullstack import base
from tests.fullstack.base import together
from tests.fullstack.tenants import (
    EXTERNAL_IPV4,
    EXTERNAL_IPV6,
    KINDS,
    UPSTREAM,
    Tenant,
    wait_paths,
    wait_working,
)

# Each step turns every kind into another. The part `races` asks for all twelve changes.
STEPS = (1, 3, 2) if "L3AGENT_REPEATS" in os.environ else (1,)
FORGED = {"X-Forwarded-For": "192.0.2.99", "X-Neutron-Router-ID": "forged", "X-Neutron-Network-ID": "forged"}


class RouterKindsTest(base.ScenarioTestCase):
    @classmethod
    def build(cls, lab):
        external = lab.api.external_network(EXTERNAL_IPV4, EXTERNAL_IPV6)
        cls.tenants = [Tenant(lab, external, number, kind, ipv6=1) for number, kind in enumerate(KINDS, 1)]
        for tenant in cls.tenants:
            tenant.forward("tcp", "2222", "22")

    def setUp(self):
        super().setUp()
        backends = contextlib.ExitStack()
        self.addCleanup(backends.close)
        for name in self.hosts:
            backends.enter_context(metadata.Backend(self.lab.host(name)))

    def wait_served(self):
        wait_working(*self.tenants)
        paths = {}
        for tenant in self.tenants:
            vm, address = tenant.inner, tenant.forwarding_ip["floating_ip_address"]
            probe = functools.partial(probes.tcp_source, self.lab.outside, vm, address, 2222, 22)
            paths[f"{tenant.name}: port forwarding"] = (probe, UPSTREAM)
            for service, guest in ((config.METADATA_IPV4, vm.ipv4), (config.METADATA_IPV6, vm.ipv6)):
                headers = {"X-Forwarded-For": [guest], "X-Neutron-Router-ID": [tenant.id]}
                probe = functools.partial(metadata.request, vm, service, FORGED)
                paths[f"{tenant.name}: metadata at {service}"] = (probe, headers)
        wait_paths(paths, "port forwarding and metadata")

    def layout(self, tenant):
        """By host, the kinds of device in each of the router's namespaces."""
        found = {}
        for host in map(self.lab.host, self.hosts):
            for name in host.namespaces():
                if name.endswith(tenant.id):
                    links = host.namespace(name).run("ip", "-brief", "link", check=False).splitlines()
                    found[host.name, name.split("-")[0]] = {line.split("-")[0] for line in links[1:]}
        return found

    def expected_layout(self, tenant):
        bound = list(self.api.hosting(tenant.router))
        self.assertEqual(2 if tenant.router["ha"] else 1, len(bound))
        edge = {"qg", "ha"} if tenant.router["ha"] else {"qg"}
        if not tenant.router["distributed"]:
            return {(host, "qrouter"): edge | {"qr"} for host in bound}
        local = {(host, "qrouter"): {"qr", "rfp"} for host in ("cmp1", "cmp2", *bound)}
        return local | {(host, "snat"): edge | {"sg"} for host in bound}

    def disable(self):
        for tenant in self.tenants:
            self.api.update("routers", tenant.id, admin_state_up=False)

    def convert(self, changes):
        for tenant, (old, new) in zip(self.tenants, changes, strict=True):
            self.api.update("routers", tenant.id, **KINDS[new])
            tenant.name = f"{old} to {new}"

    def announce_ports(self):
        """Neutron gives the interfaces another owner in silence, and OVS agents would wire them as before."""
        for tenant in self.tenants:
            for network in tenant.networks:
                for port in self.api.find("ports", device_id=tenant.id, network_id=network["id"]):
                    self.api.update("ports", port["id"], description=tenant.name)
        self.lab.wait_settled()

    def enable(self):
        for tenant in self.tenants:
            tenant.router = self.api.update("routers", tenant.id, admin_state_up=True)

    def wait_layouts(self):
        for tenant in self.tenants:
            layout = functools.partial(self.layout, tenant)
            wait_equal(self.expected_layout(tenant), layout, tenant.name, BUSY_SERVER_DEADLINE)

    def test_each_kind_serves_ipv4_ipv6_and_metadata(self):
        self.wait_served()

    def test_each_kind_turns_into_another(self):
        self.use_up()
        names, made = list(KINDS), set()
        now = list(names)
        hosts = [self.lab.host(name) for name in self.hosts]
        for step in STEPS:
            changes = [(old, names[(names.index(old) + step) % len(names)]) for old in now]
            if step == 2:
                # At last, the agents see nothing but the outcome. The ports then change their owner while
                # they are plugged, which an OVS agent only follows by starting anew.
                with self.lab.without_ovs_agents():
                    together(*(host.stop_agent for host in hosts))
                    self.disable()
                    self.convert(changes)
                    self.enable()
                    for host in hosts:
                        host.start_agent(self.agent)
                    self.wait_layouts()
            else:
                self.disable()
                wait_equal(set(), lambda: set().union(*(h.namespaces() for h in hosts)), "the routers to go")
                self.lab.wait_ovs_agents()
                self.convert(changes)
                self.announce_ports()
                self.enable()
                self.wait_layouts()
                self.lab.wait_ovs_agents()
            now = [new for _, new in changes]
            made.update(changes)
            for tenant in self.tenants:
                if tenant.router["ha"]:
                    tenant.wait_active()
            self.wait_served()
        self.assertEqual(len(KINDS) * len(STEPS), len(made))

        self.lab.wipe()
        ids = [tenant.id for tenant in self.tenants]
        wait_equal({}, lambda: base.leftovers(hosts, *ids), "the hosts to be empty")
