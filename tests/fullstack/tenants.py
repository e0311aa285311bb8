"""A router with VMs behind it, and the traffic that it must carry."""

import contextlib
import functools

from lab import probes
from lab.api import gateway_address
from lab.events import Changes
from lab.fabric import OUTSIDE_IPV4, OUTSIDE_IPV6
from lab.traffic import Pinger, Stream
from lab.waiting import wait_equal, wait_for
from tests.fullstack.base import together

EXTERNAL_IPV4 = "203.0.113.0/24"
EXTERNAL_IPV6 = "2001:db8:e::/64"
UPSTREAM = "203.0.113.1"
NETWORK_HOSTS = ("net1", "net2")

KINDS = {
    "legacy": {"distributed": False, "ha": False},
    "ha": {"distributed": False, "ha": True},
    "dvr": {"distributed": True, "ha": False},
    "dvr-ha": {"distributed": True, "ha": True},
}


def observe(probes_by_name):
    return dict(zip(probes_by_name, together(*probes_by_name.values()), strict=True))


def wait_paths(paths, what):
    """Wait until, in one round, every probe gives its expected result."""

    def wrong():
        seen = observe({name: probe for name, (probe, _) in paths.items()})
        return {
            name: f"{seen[name]}, not {right}" for name, (_, right) in paths.items() if seen[name] != right
        }

    wait_equal({}, wrong, what)


def wait_working(*tenants):
    paths = {f"{tenant.name}: {name}": path for tenant in tenants for name, path in tenant.paths().items()}
    wait_paths(paths, "traffic to flow")


def subnet_pool(api, version, *prefixes):
    """The subnet fields for a new address scope."""
    scope = api.create("address-scopes", name=prefixes[0], ip_version=version)
    pool = api.create("subnetpools", name=prefixes[0], prefixes=prefixes, address_scope_id=scope["id"])
    return {"subnetpool_id": pool["id"]}


class Tenant:
    """Two networks. `inner`, on cmp2, uses SNAT. `public`, on cmp1, has a floating IP.

    The first `ipv6` networks are dual-stack. A router without HA is on net1.
    """

    def __init__(self, lab, external, number, kind, ipv6=0, ipv4_pool=None, ipv6_pool=None):
        self.lab, self.api, self.external, self.number = lab, lab.api, external, number
        self.name = f"{kind}-{number}"
        self.ipv6 = ipv6
        self.forwarding_ip = None
        self.networks = [self.api.network(f"{self.name}-{index}") for index in range(2)]
        for index, network in enumerate(self.networks):
            self.api.subnet(network, f"10.{number}.{index}.0/24", **ipv4_pool or {})
            if index < ipv6:
                self.api.subnet(network, f"2001:db8:{number}:{index}::/64", **ipv6_pool or {})
        self.inner = lab.vm(f"{self.name}-inner", self.networks[0], "cmp2")
        self.public = lab.vm(f"{self.name}-public", self.networks[1], "cmp1")
        host = None if KINDS[kind]["ha"] else "net1"
        fields = {"host": host, "admin_state_up": False, **KINDS[kind]}
        self.router = self.api.router(self.name, external, self.networks, **fields)
        self.id = self.router["id"]
        self.gateway = gateway_address(self.router)
        self.floating_ip = self.api.floating_ip(external, self.public.id)
        if ipv6:
            lab.outside.ip(f"route replace 2001:db8:{number}::/48 via {gateway_address(self.router, 6)}")
        self.extend()
        # An update that leaves out enable_ndp_proxy makes Neutron turn it on wherever it could work.
        self.api.update("routers", self.id, admin_state_up=True, enable_ndp_proxy=False)

    def extend(self):
        """Add more while the router is still disabled, which spares the server most of its work."""

    @property
    def address(self):
        return self.floating_ip["floating_ip_address"]

    def forward(self, protocol, external_ports, internal_ports, vm=None):
        """Forward a range of ports, by default to `inner`, and return the rule's collection and id."""
        vm = vm or self.inner
        self.forwarding_ip = self.forwarding_ip or self.api.floating_ip(self.external)
        collection = f"floatingips/{self.forwarding_ip['id']}/port_forwardings"
        rule = self.api.create(
            collection,
            protocol=protocol,
            external_port_range=external_ports,
            internal_port_range=internal_ports,
            internal_port_id=vm.id,
            internal_ip_address=vm.ipv4,
        )
        return collection, rule["id"]

    def paths(self):
        """By name: a probe, and the source address that its target must see."""
        inner, public, outside = self.inner, self.public, self.lab.outside
        routes = {
            "east-west": (inner, public, public.ipv4, inner.ipv4),
            "SNAT": (inner, outside, OUTSIDE_IPV4, self.gateway),
            "floating IP out": (public, outside, OUTSIDE_IPV4, self.address),
            "floating IP in": (outside, public, self.address, UPSTREAM),
            "hairpin": (inner, public, self.address, self.gateway),
        }
        if self.ipv6:
            routes["IPv6 out"] = (inner, outside, OUTSIDE_IPV6, inner.ipv6)
            routes["IPv6 in"] = (outside, inner, inner.ipv6, "2001:db8:e::1")
        if self.ipv6 > 1:
            routes["IPv6 east-west"] = (inner, public, public.ipv6, inner.ipv6)
        return {
            name: (functools.partial(probes.tcp_source, source, target, address), seen)
            for name, (source, target, address, seen) in routes.items()
        }

    @property
    def edge(self):
        """The name of the namespace that has the gateway port."""
        return f"{'snat' if self.router['distributed'] else 'qrouter'}-{self.id}"

    def members(self):
        return [host for host in map(self.lab.host, NETWORK_HOSTS) if self.edge in host.namespaces()]

    def holders(self):
        """The names of the hosts that have the gateway address."""
        return [host.name for host in self.members() if self.gateway in host.namespace(self.edge).addresses()]

    def bound_hosts(self):
        """Those of the ports that every member has."""
        owners = ("router_gateway", "router_centralized_snat", "ha_router_replicated_interface")
        ports = self.api.find(
            "ports", device_id=self.id, device_owner=[f"network:{owner}" for owner in owners]
        )
        return {port["binding:host_id"] for port in ports}

    def wait_active(self, expected=None):
        """Wait until one host has the addresses and the API calls it active and the other standby."""

        def agreed():
            holders = self.holders()
            states = {name: "active" if name in holders else "standby" for name in NETWORK_HOSTS}
            right = len(holders) == 1 and expected in (None, holders[0])
            return right and self.api.hosting(self.router) == states and holders[0]

        return wait_for(agreed, f"{expected or 'one host'} alone to be active for {self.name}")

    def wait_standby_ready(self):
        """Wait until both members run VRRP and can reach each other."""

        def ready():
            ports = self.api.find("ports", device_id=self.id, device_owner="network:router_ha_interface")
            if [port["status"] for port in ports] != ["ACTIVE"] * 2 or len(self.members()) != 2:
                return False
            sockets = (host.namespace(self.edge).run("cat", "/proc/net/raw") for host in self.members())
            return all(":0070 " in table for table in sockets)

        wait_for(ready, f"both members of {self.name} to run VRRP", timeout=400)

    def set_ha_link(self, host, carrier):
        """Cut or mend a member's HA link. Unlike `ip link set down`, this is nothing an agent can repair."""
        namespace = self.lab.host(host).namespace(self.edge)
        (device,) = (link["ifname"] for link in namespace.show("link") if link["ifname"].startswith("ha-"))
        namespace.ip(f"link set {device} carrier {'on' if carrier else 'off'}")

    def fail_over(self):
        """Cut the active member's HA link until the other has taken over. Returns the new active host."""
        (before,) = self.holders()
        (after,) = set(NETWORK_HOSTS) - {before}
        self.set_ha_link(before, False)
        try:
            wait_equal([after], self.holders, f"{self.name} to fail over", timeout=60)
        finally:
            self.set_ha_link(before, True)
        return after


@contextlib.contextmanager
def undisturbed(test, *tenants, interval=0.01):
    """Fail unless all pings are answered, all TCP streams last and no VRRP member changes its role."""
    tenants[0].lab.wait_settled()
    with contextlib.ExitStack() as stack:
        pingers, streams, roles = {}, [], {}
        for tenant in tenants:
            outside = tenant.lab.outside
            for name, source, target, address in (
                ("SNAT", tenant.inner, outside, OUTSIDE_IPV4),
                ("floating IP", outside, tenant.public, tenant.address),
                ("east-west", tenant.inner, tenant.public, tenant.public.ipv4),
            ):
                streams.append(stack.enter_context(Stream(source, target, address)))
                pingers[f"{tenant.name}: {name}"] = stack.enter_context(Pinger(source, address, interval))
            if tenant.router["ha"]:
                holders = tenant.holders()
                for host in tenant.members():
                    transition = ("RTM_DELADDR" if host.name in holders else "RTM_NEWADDR", tenant.gateway)
                    changes = stack.enter_context(Changes(host.namespace(tenant.edge)))
                    roles[f"{tenant.name} on {host.name}"] = (transition, changes)
        yield
        test.assertEqual([], [name for name, (event, changes) in roles.items() if event in changes.seen()])
        together(*(stream.check for stream in streams))
        together(*(pinger.stop for pinger in pingers.values()))
        test.assertEqual({}, {name: pinger.gaps() for name, pinger in pingers.items() if pinger.lost})
        test.assertTrue(all(pinger.sent for pinger in pingers.values()))


@contextlib.contextmanager
def floating_ip_streams(tenant):
    """Fail unless a stream that the VM has opened, and one that the outside has, both last."""
    outside = tenant.lab.outside
    with (
        Stream(tenant.public, outside, OUTSIDE_IPV4) as out,
        Stream(outside, tenant.public, tenant.address) as back,
    ):
        together(out.check, back.check)
        yield
        together(out.check, back.check)


def fail_over_under_streams(*tenants):
    """Fail each router over. Its SNAT stream survives only if conntrackd has told the standby."""
    with contextlib.ExitStack() as stack:
        streams = [
            stack.enter_context(Stream(each.inner, each.lab.outside, OUTSIDE_IPV4)) for each in tenants
        ]
        together(*(stream.check for stream in streams))
        successors = together(*(tenant.fail_over for tenant in tenants))
        wait_working(*tenants)
        together(*(stream.check for stream in streams))
    for tenant, successor in zip(tenants, successors, strict=True):
        tenant.wait_active(successor)
