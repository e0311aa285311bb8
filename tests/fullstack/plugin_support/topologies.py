"""Clouds for the tests and the benchmark, and the placement rules written down without SQL."""

import random

from tests.fullstack.plugin_support.rows import MODES

SERVICEABLE = ("compute:nova", "compute:zone-b", "trunk:subport", "network:dhcp")
DVR_HOSTS = [host for host, mode in MODES.items() if mode != "legacy"]


def uniform_cloud(rows, routers, ha=False):
    """Like routers on net1. Each has a gateway, two subnets, and on cmp1 a VM with a floating IP."""
    for host in ("net1", "net2", "cmp1"):
        rows.host(host)
    outside = rows.subnets(rows.network("198.18.0.0/16", external=True))
    rows.agent_gateway("cmp1", outside)
    for _ in range(routers):
        router = rows.router(["net1", "net2"] if ha else ["net1"], ha=ha)
        rows.gateway(router, outside)
        for cidr in ("10.1.0.0/16", "10.2.0.0/16"):
            subnets = rows.subnets(rows.network(cidr))
            rows.interface(router, subnets)
        rows.floating_ip(router, rows.port(subnets, host="cmp1"))
    return [router["id"] for router in rows.all["routers"]]


class RandomCloud:
    def __init__(self, rows, seed, routers=8):
        self.rows = rows
        self.random = random.Random(seed)
        for host in MODES:
            rows.host(host)
        self.scopes = [
            {v: rows.add("address_scopes", name="", shared=True, ip_version=v) for v in (4, 6)} for _ in "ab"
        ]
        self.policies = [rows.add("qos_policies", name="")["id"] for _ in "ab"]
        self.externals = [self._external(number) for number in range(2)]
        self.networks = []
        for number in range(routers):
            self._router(number)

    def _chance(self, probability):
        return self.random.random() < probability

    def _external(self, number):
        cidrs = (f"198.18.{number}.0/24", f"198.19.{number}.0/24", f"2001:db8:e{number}::/64")
        network = self.rows.network(
            *cidrs, external=True, scopes=self.scopes[0] if number else None, mtu=1500
        )
        if number:
            self.rows.add("qos_network_policy_bindings", network_id=network["id"], policy_id=self.policies[0])
        for host in DVR_HOSTS:
            if MODES[host] != "dvr_no_external" and self._chance(0.7):
                self.rows.agent_gateway(host, self.rows.subnets(network)[::2])
        return network

    def _network(self):
        number, rows = len(self.networks), self.rows
        network = rows.network(
            scopes=self.random.choice([None, *self.scopes]), mtu=self.random.choice([1300, 1450])
        )
        versions = self.random.choice([(4,), (4,), (4, 6), (4, 6, 6), (6,)])
        for index, version in enumerate(versions):
            if version == 4:
                subnet = rows.subnet(network, f"10.{number}.0.0/{self.random.choice([20, 24])}")
            else:
                mode = self.random.choice([None, "slaac", "dhcpv6-stateless", "dhcpv6-stateful"])
                subnet = rows.subnet(network, f"2001:db8:{number + 1}:{index}::/64", ipv6_ra_mode=mode)
            for order, server in enumerate(self.random.sample(range(1, 9), self.random.randrange(3))):
                address = f"192.0.2.{server}" if version == 4 else f"2001:db8:f::{server}"
                rows.add("dnsnameservers", subnet_id=subnet["id"], address=address, order=order)
        self.networks.append(network)
        return network

    def _router(self, number):
        rows, pick = self.rows, self.random
        distributed, ha = self._chance(0.75), self._chance(0.35)
        eligible = ["net1", "net2"] if distributed else ["net1", "net2", "net3"]
        router = rows.router(
            pick.sample(eligible, 2 if ha else int(self._chance(0.9))),
            distributed,
            ha,
            active=self._chance(0.8),
            name=f"router {number}",
            admin_state_up=self._chance(0.92),
            enable_snat=self._chance(0.8),
        )
        rows.add("router_ndp_proxy_state", router_id=router["id"], enable_ndp_proxy=self._chance(0.4))
        if self._chance(0.8):
            rows.gateway(router, rows.subnets(pick.choice(self.externals))[:: pick.choice([2, 3])])
            if self._chance(0.4):
                rows.add("qos_router_gw_policy_bindings", router_id=router["id"], policy_id=self.policies[1])
        for hop in range(pick.randrange(3)):
            rows.add(
                "routerroutes", router_id=router["id"], destination="192.0.2.0/24", nexthop=f"10.0.0.{hop}"
            )
        if self._chance(0.3):
            rows.add("conntrack_helpers", router_id=router["id"], protocol="tcp", port=21, helper="ftp")
        shared = pick.sample(self.networks[-3:], min(len(self.networks), pick.choice([0, 1, 1])))
        own = [self._network() for _ in range(pick.choice([1, 2]))]
        for network in shared + own:
            for subnets in filter(None, (rows.subnets(network, 4), rows.subnets(network, 6))):
                rows.interface(router, subnets, admin_state_up=self._chance(0.95))
        for network in own:
            for _ in range(pick.choice([0, 1, 1, 2, 3])):
                self._port(router, network)

    def _port(self, router, network):
        rows, pick = self.rows, self.random
        owner = pick.choice([*SERVICEABLE, "compute:nova", "compute:nova", "", "baremetal:none"])
        host = pick.choice([*DVR_HOSTS, "cmp1", "cmp3", "net3", "without-agent", "", ""])
        target = (
            pick.choice(DVR_HOSTS) if host and owner.startswith("compute") and self._chance(0.3) else host
        )
        port = rows.port(rows.subnets(network), owner, host, "vm", target if target != host else None)
        if host and self._chance(0.1):
            port["_binding"]["vif_type"] = "binding_failed"
        if port["_migrating_to"] and self._chance(0.5):
            rows.add("ml2_port_bindings", port_id=port["id"], host=target, vif_type="ovs", status="INACTIVE")
        pairs = ["10.99.0.1", "10.99.0.2/32", "10.98.0.0/24", "2001:db8:99::1", "2001:db8:98::/64"]
        for address in pick.sample(pairs, pick.choice([0, 0, 2])):
            rows.add(
                "allowedaddresspairs", port_id=port["id"], ip_address=address, mac_address="fa:16:3e:ff:00:01"
            )
        if router["gw_port_id"] and rows.subnets(network, 4):
            self._floating_ip(router, port)

    def _floating_ip(self, router, port):
        forwarded = self._chance(0.2)
        floating_ip = self.rows.floating_ip(router, None if forwarded else port)
        floating_ip["status"] = self.random.choice(["ACTIVE", "DOWN"])
        if self._chance(0.4):
            self.rows.add("qos_fip_policy_bindings", fip_id=floating_ip["id"], policy_id=self.policies[1])
        for number in (22, 80) if forwarded else ():
            self.rows.add(
                "portforwardings",
                floatingip_id=floating_ip["id"],
                internal_neutron_port_id=port["id"],
                internal_ip_address=next(iter(port["_addresses"].values())),
                protocol="tcp",
                **{
                    f"{side}_port_{end}": number
                    for side in ("internal", "external")
                    for end in ("start", "end")
                },
            )

    def centralized(self, host):
        return {router["id"] for router in self.rows.all["routers"] if host in router["_hosts"]}

    def distributed(self, host, migrations=True):
        if MODES[host] == "legacy":
            return set()
        routers = {router["id"]: router for router in self.rows.all["routers"]}
        dvr = {key: router for key, router in routers.items() if router["_distributed"]}

        def related(ids):
            external = {network["id"] for network in self.externals}
            return {
                other
                for each in ids
                for other in dvr
                if other != each and routers[each]["_networks"] & dvr[other]["_networks"] - external
            }

        subnets = {
            subnet_id
            for port in self.rows.all["ports"]
            if port["device_owner"] in SERVICEABLE
            and (port["_host"] == host or (migrations and port["_migrating_to"] == host))
            for subnet_id in port["_addresses"]
        }
        direct = {key for key, router in dvr.items() if router["_subnets"] & subnets}
        return direct | related(direct) | related(related(direct)) | related(self.centralized(host))
