"""The lab's hosts on the fabric, and routers whose addresses they announce."""

import functools
import ipaddress

from lab import probes
from lab.api import OVS_AGENT, gateway_address
from lab.fabric import OUTSIDE_IPV4, OUTSIDE_IPV6
from lab.racks import DEVICE, PUBLIC, SCOPED, SEGMENTS, WORLD, Racks, Seat
from lab.traffic import Stream
from lab.waiting import wait_equal, wait_for
from tests.fullstack import base
from tests.fullstack.base import together
from tests.fullstack.tenants import KINDS, Tenant, subnet_pool, wait_paths

# Each daemon serves a network host and a compute host. An HA router's members must share a rack's segment.
SEATS = {
    "routed": {"net1": (1, "frr"), "net2": (2, "bird"), "cmp1": (1, "bird"), "cmp2": (2, "frr")},
    "segments": {"net1": (1, "frr"), "net2": (1, "bird"), "cmp1": (1, "bird"), "cmp2": (2, "frr")},
}


def new_racks(lab, wiring):
    return Racks(lab.directory, wiring, {lab.host(name): Seat(*at) for name, at in SEATS[wiring].items()})


def announcing(external, config):
    return config | {"l3agent": config["l3agent"] | {"announced_networks": f"{external['id']}:{DEVICE}"}}


def announce(external, configure=base.agent_config):
    """Have l3agent announce this network on all hosts."""
    hosts = base.use_hosts(
        *SEATS["routed"], agent="l3agent", configure=lambda name: announcing(external, configure(name))
    )
    together(*(host.wait_ready for host in hosts))


def map_bridge(lab, name, physical_network):
    host = lab.host(name)
    host.ovs_agent.kill()
    host.start_ovs_agent({"ovs": {"bridge_mappings": f"{physical_network}:{DEVICE}"}})
    wait_equal(
        {physical_network: DEVICE},
        lambda: lab.api.agent(name, OVS_AGENT)["configurations"]["bridge_mappings"],
        f"the OVS agent of {name} to report",
    )


def scope_pools(api):
    """By IP version: the subnet fields for the external network's address scope."""
    ranges = zip((4, 6), PUBLIC, SCOPED, *SEGMENTS.values(), strict=True)
    return {version: subnet_pool(api, version, *prefixes) for version, *prefixes in ranges}


def flat_network(api, pools):
    network = api.external_network()
    for version, cidr in zip(pools, PUBLIC, strict=True):
        api.subnet(network, cidr, **pools[version])
    return network


def segmented_network(api, pools):
    """Returns it, and the ids of each rack's subnets."""
    provider = {"provider:network_type": "flat", "provider:physical_network": "rack1"}
    network = api.network("external", **{"router:external": True}, **provider)
    segments = {
        1: api.find("segments", network_id=network["id"])[0],
        2: api.create("segments", network_id=network["id"], network_type="flat", physical_network="rack2"),
    }
    subnets = {rack: [] for rack in segments}
    for rack, segment in segments.items():
        for version, cidr in zip(pools, SEGMENTS[rack], strict=True):
            prefix = ipaddress.ip_network(cidr)
            subnet = api.subnet(
                network,
                cidr,
                segment_id=segment["id"],
                service_types=["network:floatingip_agent_gateway", "network:router_gateway"],
                allocation_pools=[{"start": str(prefix[64]), "end": str(prefix[126])}],
                **pools[version],
            )
            subnets[rack].append(subnet["id"])
    api.subnet(network, PUBLIC[0], service_types=["network:routed", "network:floatingip"], **pools[4])
    return network, subnets


def tcp(source, target, address, seen, *ports):
    """A path, as `wait_paths` takes it."""
    return functools.partial(probes.tcp_source, source, target, address, *ports), seen


def floating_paths(tenant):
    return {
        "floating IP out": tcp(tenant.public, WORLD, OUTSIDE_IPV4, tenant.address),
        "floating IP in": tcp(WORLD, tenant.public, tenant.address, OUTSIDE_IPV4),
    }


def nat_paths(tenant):
    return floating_paths(tenant) | {"SNAT": tcp(tenant.inner, WORLD, OUTSIDE_IPV4, tenant.gateway)}


def floating_streams(stack, tenant):
    """One that the VM has opened, and one that the world has."""
    ends = ((tenant.public, WORLD, OUTSIDE_IPV4), (WORLD, tenant.public, tenant.address))
    return [stack.enter_context(Stream(*each)) for each in ends]


def wait_announced(racks, expected):
    """`expected` has the one host that announces each prefix."""

    def wrong():
        seen = racks.announced()
        return {prefix: seen.get(prefix) for prefix, host in expected.items() if seen.get(prefix) != {host}}

    wait_equal({}, wrong, f"the leaves to have {expected}")


def migrate(racks, tenant, destination):
    """Move a DVR router's `public` VM live. Its floating IP is announced where the VM is, and only there."""
    vm, namespace = tenant.public, f"qrouter-{tenant.id}"
    vm.prepare_migration(destination)
    wait_for(
        lambda: (
            namespace in destination.namespaces()
            and tenant.address in destination.namespace(namespace).run("nft", "list", "ruleset")
        ),
        f"{destination.name} to expect the VM",
    )
    wait_announced(racks, {tenant.address: vm.host.name})
    vm.finish_migration(destination)
    wait_announced(racks, {tenant.address: destination.name})
    wait_paths(floating_paths(tenant), "the VM to be reached in its new rack")


class RackTenant(Tenant):
    """`inner` uses SNAT and `public` has a floating IP, on a private network. `scoped` is on a dual-stack
    network in the external network's address scope. It has the forwarded port, as that crosses no scopes.
    """

    def __init__(self, lab, external, pools, number, kind, vm_host, router_host, gateway_subnets=()):
        self.lab, self.api, self.external, self.number = lab, lab.api, external, number
        self.name = f"{kind}-{number}"
        self.forwarding_ip = None
        self.prefixes = (f"198.18.{number}.0/24", f"2001:db8:100:{number}::/64")
        private = self.api.network(f"{self.name}-private", f"10.{number}.0.0/24")
        scoped = self.api.network(f"{self.name}-scoped")
        for version, cidr in zip(pools, self.prefixes, strict=True):
            self.api.subnet(scoped, cidr, **pools[version])
        self.networks = [private, scoped]
        self.inner = lab.vm(f"{self.name}-inner", private, "cmp2")
        self.public = lab.vm(f"{self.name}-public", private, vm_host)
        self.scoped = lab.vm(f"{self.name}-scoped", scoped, vm_host)
        fields = {"host": router_host, "admin_state_up": False, **KINDS[kind]}
        self.id = self.api.router(self.name, None, self.networks, **fields)["id"]
        gateway = {"network_id": external["id"]}
        if gateway_subnets:
            gateway["external_fixed_ips"] = [{"subnet_id": id} for id in gateway_subnets]
        self.router = self.api.update("routers", self.id, external_gateway_info=gateway)
        self.gateway = gateway_address(self.router)
        self.floating_ip = self.api.floating_ip(external, self.public.id)
        self.forward("tcp", "2222", "22", self.scoped)
        self.api.update("routers", self.id, admin_state_up=True, enable_ndp_proxy=False)

    @property
    def forwarded(self):
        return self.forwarding_ip["floating_ip_address"]

    def paths(self):
        paths = nat_paths(self)
        # A DVR router's scoped VM answers by `fip-`, which knows nothing of the forwarding.
        if not self.router["distributed"]:
            paths["forwarded"] = tcp(WORLD, self.scoped, self.forwarded, OUTSIDE_IPV4, 2222, 22)
        for name, own, far in (
            ("IPv4", self.scoped.ipv4, OUTSIDE_IPV4),
            ("IPv6", self.scoped.ipv6, OUTSIDE_IPV6),
        ):
            paths[f"scoped {name} out"] = tcp(self.scoped, WORLD, far, own)
            paths[f"scoped {name} in"] = tcp(WORLD, self.scoped, own, far)
        return paths

    def announcements(self, gateways):
        """The host that must announce each prefix. A rack segment's `gateways` need no route."""
        (holder,) = self.holders()
        found = dict.fromkeys((self.address, self.forwarded, *self.prefixes), holder)
        if gateways:
            found |= dict.fromkeys((self.gateway, gateway_address(self.router, 6)), holder)
        if self.router["distributed"]:
            found[self.address] = self.public.host.name
            found |= dict.fromkeys((self.scoped.ipv4, self.scoped.ipv6), self.scoped.host.name)
        return found
