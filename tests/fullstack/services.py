"""Firewall groups and VPN tunnels, made through the REST API."""

import re

from lab import probes, services
from lab.waiting import wait_equal, wait_for
from tests.fullstack import base

KEY = "hush-hush-hush"
GROUPS, CONNECTIONS = "fwaas/firewall_groups", "vpn/ipsec-site-connections"


class ServicesTestCase(base.ScenarioTestCase):
    extensions, verdicts = "fwaas_v2,fwaas_v2_log,vpnaas", None

    @property
    def server_config(self):
        return services.server(self.plugin)

    @classmethod
    def agent_config(cls, name):
        config = services.agent(base.shared_lab().directory / "etc", cls.extensions, cls.verdicts)
        return (
            base.agent_config(name)
            | config
            | {"l3agent": base.agent_config(name)["l3agent"] | config["l3agent"]}
        )

    def wait_status(self, expected, collection, *resources):
        def statuses():
            return {self.api.show(collection, resource["id"])["status"] for resource in resources}

        wait_equal({expected}, statuses, f"the status of the {collection}")

    def firewall_group(self, tenant, ingress, egress, ping=False):
        """On both interfaces. It allows TCP to these ports. Returns it and its two rules."""
        api, rules, policies = self.api, [], []
        for port in (ingress, egress):
            fields = {"protocol": "tcp", "action": "allow", "destination_port": str(port), "name": "open"}
            rules.append(api.create("fwaas/firewall_rules", **fields))
            more = [api.create("fwaas/firewall_rules", protocol="icmp", action="allow")] if ping else []
            ids = [each["id"] for each in (rules[-1], *more)]
            policies.append(api.create("fwaas/firewall_policies", firewall_rules=ids)["id"])
        ports = api.find(
            "ports", device_id=tenant.id, network_id=[network["id"] for network in tenant.networks]
        )
        group = api.create(
            "fwaas/firewall_groups",
            name=tenant.name,
            ports=[port["id"] for port in ports if "interface" in port["device_owner"]],
            ingress_firewall_policy_id=policies[0],
            egress_firewall_policy_id=policies[1],
        )
        return group, *rules

    def tunnel(self, one, other, version="v2", first="bi-directional", **ipsec_policy):
        """Between all IPv4 subnets of two tenants. `first` is `one`'s role. Returns the two connections."""
        api, policy = self.api, {"auth_algorithm": "sha256", "pfs": "group14"}
        ike, ipsec = (
            api.create("vpn/ikepolicies", ike_version=version, **policy),
            api.create("vpn/ipsecpolicies", **policy, **ipsec_policy),
        )
        connections = []
        for near, far in ((one, other), (other, one)):
            subnets = [network["subnets"][0] for network in near.networks]
            prefixes = [f"10.{far.number}.{index}.0/24" for index in range(2)]
            connection = api.create(
                "vpn/ipsec-site-connections",
                vpnservice_id=api.create("vpn/vpnservices", router_id=near.id)["id"],
                ikepolicy_id=ike["id"],
                ipsecpolicy_id=ipsec["id"],
                local_ep_group_id=api.create("vpn/endpoint-groups", type="subnet", endpoints=subnets)["id"],
                peer_ep_group_id=api.create("vpn/endpoint-groups", type="cidr", endpoints=prefixes)["id"],
                peer_address=far.gateway,
                peer_id=far.gateway,
                psk=KEY,
                initiator=first if near is one else "bi-directional",
            )
            connections.append(connection)
        return connections

    def wait_tunnelled(self, source, target):
        wait_for(
            lambda: probes.tcp_source(source, target, target.ipv4) == source.ipv4, "the tunnel to carry TCP"
        )

    def charons(self):
        return self.lab.host("net1").run("pgrep", "--exact", "charon").split()

    def swanctl(self, tenant, *words):
        uri = f"unix:///var/lib/neutron/ipsec/{tenant.id}/var/run/charon.vici"
        return self.lab.host("net1").run("swanctl", *words, "--uri", uri, check=False)

    def finished_sas(self):
        script = "for s in /var/lib/neutron/ipsec/*/var/run/charon.vici; do swanctl -l -u unix://$s; done"

        def listed():
            text = "".join(self.lab.host(name).run("sh", "-c", script, check=False) for name in self.hosts)
            is_busy = re.search(r"CONNECTING|CREATED|INSTALLING|active: |queued: ", text)
            return not is_busy and re.findall(r"^ +in +([0-9a-f]{8})", text, re.MULTILINE)

        return set(wait_for(listed, "the tunnels' negotiations to end"))

    def leave_one_sa(self, ends):
        """The stock agent has both ends initiate. One then stalls for minutes, or drops a duplicate SA."""

        def begin_anew():
            for tenant, name in ends.items():
                self.swanctl(tenant, "--terminate", "--force", "--ike", name)
            tenant, name = next(iter(ends.items()))
            self.swanctl(tenant, "--initiate", "--child", name, "--timeout", "10")
            listed = [self.swanctl(tenant, "--list-sas") for tenant in ends]
            return [(text.count("IKEv2"), text.count("INSTALLED")) for text in listed]

        wait_equal([(1, 1), (1, 1)], begin_anew, "one SA at each end")

    def wait_loaded(self, ends):
        """`ends` has a connection's id by tenant. Returns it."""
        wait_for(
            lambda: all(name in self.swanctl(end, "--list-conns") for end, name in ends.items()),
            "the charons",
        )
        return ends
