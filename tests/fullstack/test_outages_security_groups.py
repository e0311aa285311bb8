"""`check --cloud` where the compute hosts enforce security groups, with the OVS agent's own firewall."""

from lab.fabric import OUTSIDE, OUTSIDE_IPV4
from lab.waiting import wait_equal, wait_for
from tests.fullstack import base
from tests.fullstack.outages import COMPUTE_HOSTS, FAR_PORT, VM_PORT, ListeningTenant
from tests.fullstack.tenants import EXTERNAL_IPV4
from tests.fullstack.verdicts import BROKEN, UNPROVEN, WORKS, Expected, Question, echoing

ENFORCING = {"securitygroup": {"firewall_driver": "openvswitch", "enable_security_group": True}}


def restart_ovs_agents(lab, config):
    def restart(host):
        host.freeze_resting_ovs_agent()
        host.ovs_agent.kill()
        host.start_ovs_agent(config)
        wait_for(host.ovs_agent_rests, f"the OVS agent of {host.name}")

    base.together(*(lambda name=name: restart(lab.host(name)) for name in COMPUTE_HOSTS))


class SecurityGroupsTest(base.ScenarioTestCase):
    plugin = "l3agent-router"

    @classmethod
    def build(cls, lab):
        restart_ovs_agents(lab, ENFORCING)
        external = lab.api.external_network(EXTERNAL_IPV4)
        cls.tenants = [ListeningTenant(lab, external, n, kind) for n, kind in enumerate(("legacy", "dvr"), 1)]

    @classmethod
    def tearDownClass(cls):
        super().tearDownClass()
        restart_ovs_agents(base.shared_lab(), None)

    def give_rules(self, *rules):
        """Put all VMs in a new group that has only these."""
        group = self.api.create("security-groups", name="chosen")
        for rule in group["security_group_rules"]:
            self.api.delete("security-group-rules", rule["id"])
        for rule in rules:
            self.api.create("security-group-rules", security_group_id=group["id"], **rule)
        for vm in (vm for each in self.tenants for vm in (each.inner, each.public)):
            self.api.update("ports", vm.id, security_groups=[group["id"]])

    def assert_verdicts(self, ask, passes, *expected):
        for question in map(ask, self.tenants):
            wait_equal(passes, question.passes, f"the probe of {question.words}")
            self.assertIsNone(Expected(*expected).mismatch(question.ask()), question.words)

    def test_a_security_group_is_named_and_never_blamed_on_the_switch(self):
        def inbound(tenant):
            return Question((tenant.address, "--tcp", str(VM_PORT)), OUTSIDE, tenant.address, VM_PORT)

        def outbound(tenant):
            return Question((tenant.inner.ipv4,), tenant.inner, OUTSIDE_IPV4, FAR_PORT)

        def east_west(tenant):
            far = tenant.public.ipv4
            return Question((tenant.inner.ipv4, far, "--tcp", str(VM_PORT)), tenant.inner, far, VM_PORT)

        for tenant in self.tenants:
            self.addCleanup(tenant.listeners.close)
        self.enterContext(echoing(OUTSIDE, FAR_PORT))
        out, pings = {"direction": "egress"}, {"direction": "ingress", "protocol": "icmp"}
        port = {
            "direction": "ingress",
            "protocol": "tcp",
            "port_range_min": VM_PORT,
            "port_range_max": VM_PORT,
        }

        self.give_rules(out, pings, port)
        for ask in (inbound, outbound, east_west):
            self.assert_verdicts(ask, True, WORKS)
        self.give_rules(out)
        self.assert_verdicts(inbound, False, BROKEN, ("security group",), ("cmp1",))
        self.assert_verdicts(east_west, False, BROKEN, ("security group",), ("cmp1",))
        self.assert_verdicts(outbound, True, UNPROVEN, ("vm",), ("cmp2",), ("net1",))
        self.give_rules(out, port)
        self.assert_verdicts(inbound, True, WORKS)
        # The router's probes pass, and the real traffic does not.
        self.give_rules(pings, *(port | {"remote_ip_prefix": each.gateway} for each in self.tenants))
        self.assert_verdicts(outbound, False, UNPROVEN, ("security group",), ("cmp2",))
        self.assert_verdicts(inbound, False, UNPROVEN, ("security group",), ("cmp1",))
