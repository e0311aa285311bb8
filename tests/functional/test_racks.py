"""Floating IPs on a routed external network, whose racks share no layer 2."""

from l3agent.cli import snapshot
from l3agent.errors import ServerError
from lab.waiting import wait_equal
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.commands import l3agent
from tests.functional.support.resources import Port, Subnet
from tests.functional.support.sites import seen_as


class RacksTestCase(CloudTestCase):
    """`one` is in the rack of the router's gateway, and `two` in another. `leaf` routes between them."""

    distributed = True

    def setUp(self):
        super().setUp()
        cloud, options = self.cloud, {"agent": {"extensions": "port_forwarding"}}
        self.one, self.two = cloud.host("net1", **options), cloud.host("cmp2", "dvr")
        self.rack1, self.beside1, self.rack2, self.beside2, self.rack3 = (
            Subnet(f"198.18.{number}.0/24", segment_id=segment) for number, segment in enumerate("aabbc")
        )
        self.pool = Subnet("203.0.113.0/24")
        self.external = cloud.network(
            self.rack1, self.beside1, self.rack2, self.beside2, self.rack3, self.pool
        )
        self.red = cloud.network("10.1.1.0/24")
        self.router = cloud.router(self.external, self.red, hosts=[self.one], distributed=self.distributed)
        for host, subnet in ((self.one, self.rack1), (self.two, self.rack2)):
            self.neutron.agent_gateways[host.name, self.external.id] = Port(
                self.external, {subnet.allocate(): subnet}, "network:floatingip_agent_gateway", host.name
            )
        self.leaf = cloud.outside(self.external)
        self.leaf.ip("address flush dev eth0")
        self.leaf.sysctl({"net/ipv4/ip_forward": 1})
        self.cable(self.one, self.rack1, self.beside1)
        self.cable(self.two, self.rack2, self.beside2)
        self.pulls, self.pull_fails = [], False
        self.neutron.before_call = self.note_pull

    def cable(self, host, *subnets):
        trunk = self.cloud.trunk(host, self.external)
        self.cloud.fabric.ip(f"link set {trunk} netns {self.leaf.path}")
        self.leaf.ip(f"link set {trunk} up", *(f"address add {s.first}/24 dev {trunk}" for s in subnets))

    def note_pull(self, name, arguments):
        if name == "bulk_pull" and arguments["resource_type"] == "Subnet":
            self.pulls.append(arguments["filter_kwargs"])
            if self.pull_fails:
                raise ServerError("bulk_pull failed")

    def floating(self, host, subnet):
        guest = self.cloud.vm(self.red, host)
        return guest, self.router.add_floating_ip(guest, subnet)

    def on_link(self, host):
        routes = host.namespace(f"fip-{self.external.id}").show("route")
        return {route["dst"] for route in routes if route["dev"].startswith("fg-")}

    def left_out(self, host):
        return {item.id: item.reason for _, item in host.converge().left_out}


class OnLinkTest(RacksTestCase):
    def test_floating_ips_reach_other_racks_and_each_other(self):
        ends = [self.floating(self.one, self.rack1), self.floating(self.two, self.rack2)]
        for host in (self.one, self.two):
            ends.append(self.floating(host, self.pool))
            holder = self.neutron.agent_gateways[host.name, self.external.id].ipv4
            self.leaf.ip(f"route add {ends[-1][1].address} via {holder}")
        self.cloud.apply()
        for source, target in ((0, 1), (1, 0), (2, 3), (3, 2), (0, 3)):
            (guest, floating), (peer, peers_floating) = ends[source], ends[target]
            self.assertEqual(floating.address, seen_as(guest, peer, peers_floating.address))
        self.assertEqual({self.rack1.cidr, self.beside1.cidr}, self.on_link(self.one))
        self.assertEqual({self.rack2.cidr, self.beside2.cidr}, self.on_link(self.two))

    def test_routers_of_different_racks_agree_on_the_shared_namespace(self):
        self.floating(self.two, self.rack2)
        blue = self.cloud.network("10.2.2.0/24")
        other = self.cloud.router(self.external, blue, hosts=[], distributed=True)
        other.gateway.fixed_ips = {self.rack2.allocate(): self.rack2}
        self.cloud.vm(blue, self.two)
        agent = self.two.start_agent()
        self.assertEqual(1, len({each.info.agent_gateway for each in agent.tracker.confirmed()}))
        self.assertEqual({self.rack2.cidr, self.beside2.cidr}, self.on_link(self.two))

    def test_nothing_is_pulled_where_the_ports_tell_all(self):
        self.floating(self.one, self.rack1)
        self.floating(self.one, self.beside1)
        self.assertEqual({}, self.left_out(self.one))
        for subnet in self.external.subnets:
            subnet.segment_id = None
        self.floating(self.two, self.pool)
        self.assertEqual({}, self.left_out(self.two))
        self.assertEqual({subnet.cidr for subnet in self.external.subnets}, self.on_link(self.two))
        self.assertEqual([], self.pulls)

    def test_saved_replies_do_with_and_without_the_subnets(self):
        self.floating(self.two, self.pool)
        files, _ = self.two.snapshot(self.neutron)
        self.two.stop()
        for name, saved, expected in (
            ("with", files, {self.rack2.cidr, self.beside2.cidr}),
            ("without", files | {"bulk_pull": {}}, {self.rack2.cidr}),
        ):
            snapshot.write(self.cloud.directory / name, saved)
            done = l3agent(self.two, "apply", self.cloud.directory / name)
            self.assertEqual(0, done.returncode, done.stdout + done.stderr)
            self.assertEqual(expected, self.on_link(self.two))


class OtherSegmentTest(RacksTestCase):
    def test_a_floating_ip_is_in_error_while_its_vm_is_in_another_rack(self):
        guest, floating = self.floating(self.one, self.rack1)
        _, routed = self.floating(self.two, self.pool)
        self.one.start_agent()
        self.two.start_agent()
        wait_equal(("ACTIVE", "ACTIVE"), lambda: (floating.status, routed.status), "the first statuses")
        for host, status in ((self.two, "ERROR"), (self.one, "ACTIVE")):
            guest.port.migrating_to = host.name
            self.cloud.notify(self.router)
            guest.move(host)
            self.cloud.notify(self.router)
            wait_equal(status, lambda: floating.status, f"the status on {host.name}")
            # An operator's own route still brings it to either host.
            holder = self.neutron.agent_gateways[host.name, self.external.id].ipv4
            self.leaf.ip(f"route replace {floating.address} via {holder}")
            self.assertEqual(floating.address, seen_as(guest, self.leaf, FAR[4]))
        self.assertIn(f"{floating.address} is in 198.18.0.0/24, which is on another segment", self.log.output)

    def test_a_host_that_announces_the_network_serves_it(self):
        guest, floating = self.floating(self.two, self.rack1)
        self.assertEqual([floating.id], list(self.left_out(self.two)))
        self.two.netns.ip("link add br-ex up type bridge")
        self.two.configure({"l3agent": {"announced_networks": f"{self.external.id}:br-ex"}})
        self.assertEqual({}, self.left_out(self.two))
        holder = self.neutron.agent_gateways["cmp2", self.external.id].ipv4
        self.leaf.ip(f"route add {floating.address} via {holder}")
        self.assertEqual(floating.address, seen_as(guest, self.leaf, FAR[4]))

    def test_the_snat_host_judges_only_those_that_it_holds(self):
        self.floating(self.two, self.rack2)
        _, unbound = self.floating(None, self.rack2)
        self.assertEqual([unbound.id], list(self.left_out(self.one)))
        self.assertEqual({}, self.left_out(self.two))

    def test_a_failed_pull_harms_nothing_and_is_made_again(self):
        guest, working = self.floating(self.two, self.rack2)
        _, dead = self.floating(self.two, self.rack1)
        self.pull_fails = True
        self.two.start_agent(wait=False)
        wait_equal("ACTIVE", lambda: working.status, "the router to be built")
        self.assertEqual(working.address, seen_as(guest, self.leaf, FAR[4]))
        self.assertEqual({self.rack2.cidr}, self.on_link(self.two))

        self.pull_fails = False
        wait_equal("ERROR", lambda: dead.status, "the next pull")
        self.pull_fails = True
        _, later = self.floating(self.two, self.rack2)
        self.two.classic.routers_updated({}, routers=[self.router.id])
        wait_equal("ACTIVE", lambda: later.status, "a change without a pull")
        self.assertEqual("ERROR", dead.status)
        self.assertEqual({self.rack2.cidr, self.beside2.cidr}, self.on_link(self.two))


class LegacyTest(RacksTestCase):
    distributed = False

    def test_addresses_of_another_segment_are_in_error(self):
        subnets = (self.beside1, self.pool, self.rack2)
        floating_ips = [self.floating(self.one, subnet)[1] for subnet in subnets]
        floating_ips.append(self.router.add_floating_ip(subnet=self.rack3))
        self.neutron.forward(floating_ips[-1], "tcp", 80, "10.1.1.99", 80)
        self.one.start_agent()
        wait_equal(
            ["ACTIVE", "ACTIVE", "ERROR", "ERROR"], lambda: [ip.status for ip in floating_ips], "the statuses"
        )

    def test_a_gateway_on_no_segment_cannot_tell(self):
        self.router.gateway.fixed_ips = {self.pool.allocate(): self.pool}
        self.floating(self.one, self.rack1)
        self.assertEqual({}, self.left_out(self.one))
