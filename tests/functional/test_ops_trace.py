"""What `trace` says is held against what real packets do."""

from l3agent.errors import L3AgentError
from lab import probes
from lab.waiting import wait_for
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.hosts import METADATA_IPV4
from tests.functional.support.operations import ask, operate, run
from tests.functional.support.resources import new_id


class LegacyTraceTest(CloudTestCase):
    distributed = False

    def setUp(self):
        super().setUp()
        cloud = self.cloud
        quiet = {"drift_check_interval": 3600}
        self.host = cloud.host(
            agent={"extensions": "port_forwarding,fip_qos", "check_child_processes_interval": 0},
            l3agent=quiet,
        )
        external = cloud.network("203.0.113.0/24", "2001:db8:e::/64")
        red = cloud.network("10.1.1.0/24", "2001:db8:1::/64")
        blue = cloud.network("10.1.2.0/24", "2001:db8:2::/64")
        scoped = cloud.network("10.1.3.0/24", scopes={4: new_id()})
        self.router = router = cloud.router(
            external, red, blue, scoped, hosts=[self.host], distributed=self.distributed, name="web"
        )
        self.outside = cloud.outside(external)
        self.plain, self.public, self.apart = (cloud.vm(net, self.host) for net in (red, blue, scoped))
        self.floating = router.add_floating_ip(self.public)
        self.floating.qos_policy_id = self.neutron.qos_policy(egress=8000)
        self.forwarded = router.add_floating_ip()
        self.neutron.forward(self.forwarded, "udp", 5353, self.plain.ipv4, 53)
        self.neutron.forward(self.forwarded, "udp", "7000:7010", self.plain.ipv4, "7000:7010")
        operate(self, self.host)

    def trace(self, source, destination, port=4000):
        return ask(self.host, "trace", "web", source, destination, "--udp", port)

    def assert_arrives(self, guest, source, target, address, port=4000):
        """The real packet is awaited at the port that the trace names."""
        trace = self.trace(source, address, port)
        self.assertEqual("leaves", trace["verdict"], trace)
        self.assertIn(trace["destination"], target.addresses())
        self.assertIn(trace["next_hop"], target.addresses())
        seen = wait_for(
            lambda: probes.udp_exchange(guest, target, address, port, trace["port"], 0.3)[0], "a packet", 20
        )
        self.assertEqual(seen, trace["source"], trace)
        return trace

    def follows_other_programs_rules(self, inner, source, target):
        way = source, source.ipv4, target, target.ipv4
        inner.run("nft", "add table ip mine; add chain ip mine c { type filter hook forward priority 0; }")
        for program in ("iptables-nft", "iptables-legacy"):
            inner.run(program, "-A", "FORWARD", "-p", "udp", "--dport", "4002", "-j", "REJECT")
            self.assertEqual([], self.assert_arrives(*way)["caveats"])
            self.assert_dropped(*way, f"{program} -t filter -A FORWARD -p udp", 4002)
            inner.run(program, "-I", "FORWARD", "-m", "ttl", "--ttl-gt", "9", "-j", "ACCEPT")
            trace = self.trace(source.ipv4, target.ipv4, 4002)
            self.assertEqual("leaves", trace["verdict"])
            self.assertIn(f"may drop it: {program}", trace["caveats"][0])
            inner.run(program, "-F")
        inner.run("nft", "add rule ip mine c udp dport 4002 drop; add rule ip mine c ip ttl 7 drop")
        self.assert_dropped(*way, "table ip mine chain c: udp dport 4002", 4002)
        self.assertIn(
            "may drop or change it: table ip mine chain c: ip ttl 7", self.assert_arrives(*way)["caveats"][0]
        )
        inner.run("nft", "delete table ip mine")

    def assert_dropped(self, guest, source, target, address, cause, port=4000):
        trace = self.trace(source, address, port)
        self.assertEqual("dropped", trace["verdict"], trace)
        self.assertIn(cause, trace["reason"])
        self.assertIsNone(probes.udp_exchange(guest, target, address, port, timeout=0.2)[0])

    def test_paths_and_translations(self):
        plain, public, outside = self.plain, self.public, self.outside
        self.assert_arrives(plain, plain.ipv4, public, public.ipv4)
        self.assert_arrives(plain, plain.ipv6, public, public.ipv6)
        self.assert_arrives(plain, plain.ipv6, outside, FAR[6])
        snat = self.assert_arrives(plain, plain.ipv4, outside, FAR[4])
        out = self.assert_arrives(public, public.ipv4, outside, FAR[4])
        self.assert_arrives(outside, outside.ipv4, public, self.floating.address)
        self.assert_arrives(outside, outside.ipv4, plain, self.forwarded.address, 5353)
        self.assert_arrives(outside, outside.ipv4, plain, self.forwarded.address, 7004)
        self.assertEqual(
            (self.router.edge, self.router.gateway.device("qg")), (snat["namespace"], snat["device"])
        )
        self.assertEqual("fg-" if self.distributed else "qg-", out["device"][:3])
        steps = [f"{step['kind']} {step['text']}" for step in out["steps"]]
        self.assertIn("limit what exceeds 8000 kbit/s is dropped", steps)
        rule = f"from {public.ipv4}/32 lookup 16" if self.distributed else "from all lookup main"
        self.assertIn(rule, steps[1])
        if not self.distributed:
            self.assert_arrives(plain, plain.ipv4, public, self.floating.address)

        self.assert_dropped(plain, plain.ipv4, self.apart, self.apart.ipv4, "chain into_ipv4_scope")
        self.assert_dropped(outside, outside.ipv4, plain, "203.0.113.200", "would go back there")
        self.assertEqual("local", ask(self.host, "trace", "web", plain.ipv4, "10.1.1.1")["verdict"])
        self.assertTrue(probes.ping(plain, "10.1.1.1", 10))
        status, text = run(self.host, "trace", self.router.id[:6], plain.ipv4, FAR[4])
        self.assertEqual(0, status)
        self.assertIn(f"as {self.router.gateway.ipv4} to {FAR[4]}", text.splitlines()[-1])

    def test_it_tells_what_is_loaded_and_not_what_is_wanted(self):
        self.cloud.pause_repairs()
        plain, public, outside = self.plain, self.public, self.outside
        inner = self.host.namespace(self.router.qrouter)
        inner.run("nft", f"add element inet l3agent floating_sources {{ {plain.ipv4} : 203.0.113.99 }}")
        if not self.distributed:
            self.assertEqual(
                "203.0.113.99", self.assert_arrives(plain, plain.ipv4, outside, FAR[4])["source"]
            )
        inner.run("nft", "insert rule inet l3agent forward udp dport 4001 counter drop")
        self.assert_dropped(plain, plain.ipv4, public, public.ipv4, "udp dport 4001", 4001)
        self.assert_arrives(plain, plain.ipv4, public, public.ipv4)
        inner.ip(f"route add unreachable {public.ipv4}")
        self.assert_dropped(plain, plain.ipv4, public, public.ipv4, "no route")
        inner.ip(f"route del unreachable {public.ipv4}")
        inner.sysctl({"net/ipv6/conf/all/forwarding": 0})
        self.assert_dropped(plain, plain.ipv6, public, public.ipv6, "forwarding is off")
        self.follows_other_programs_rules(inner, plain, public)
        inner.run("nft", "insert rule inet l3agent forward ip ttl 7 drop")
        trace = self.trace(plain.ipv4, public.ipv4)
        self.assertEqual("unknown", trace["verdict"])

        for words, cause in (
            (("web", plain.ipv4, FAR[6]), "not of one address family"),
            (("web", plain.ipv4, FAR[4], "--in", "eth0"), "has no port 'eth0'"),
            (("mail", plain.ipv4, FAR[4]), "has no router 'mail'"),
        ):
            self.assertIn(cause, str(self.assertRaises(L3AgentError, run, self.host, "trace", *words)))


class DistributedTraceTest(LegacyTraceTest):
    distributed = True


class MetadataTraceTest(CloudTestCase):
    def test_the_redirect_and_its_guard(self):
        host = self.cloud.host(DEFAULT={"enable_metadata_proxy": True})
        red = self.cloud.network("10.1.1.0/24")
        router = self.cloud.router(None, red, hosts=[host])
        vm = self.cloud.vm(red, host)
        operate(self, host)
        trace = ask(host, "trace", router.id, vm.ipv4, METADATA_IPV4, "--tcp", 80)
        self.assertEqual(("local", 9697), (trace["verdict"], trace["port"]))
        self.assertEqual(
            "dropped", ask(host, "trace", router.id, vm.ipv4, "10.1.1.1", "--tcp", 9697)["verdict"]
        )

        def connects(*address):
            with vm.socket(2, 1) as client:
                client.settimeout(0.3)
                return client.connect_ex(address) == 0

        wait_for(lambda: connects(METADATA_IPV4, 80), "the proxy", 20)
        self.assertFalse(connects("10.1.1.1", 9697))
