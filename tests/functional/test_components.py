"""The two DVR components come, go and fail on their own."""

import itertools

from lab.probes import ping, tcp_source
from lab.traffic import Pinger, Stream
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.kernel import Events
from tests.tiers import alone

STATES = [(), ("centralized",), ("distributed",), ("centralized", "distributed")]


class ComponentTest(CloudTestCase):
    """`here` gains and loses components, and `other` has whatever it lacks."""

    plugin = True

    def setUp(self):
        super().setUp()
        cloud = self.cloud
        self.here, self.other = cloud.host("here"), cloud.host("other")
        self.external = cloud.network("203.0.113.0/24")
        self.red, self.blue = cloud.network("10.1.1.0/24"), cloud.network("10.1.2.0/24")
        self.router = cloud.router(self.external, self.red, self.blue, hosts=[self.other], distributed=True)
        self.outside = cloud.outside(self.external)
        self.moving, self.staying = cloud.vm(self.red, self.other), cloud.vm(self.blue, self.other)
        self.floating = self.router.add_floating_ip(self.moving)
        self.here.start_agent()
        self.other.start_agent()

    def become(self, state):
        self.router.hosts = ["here" if "centralized" in state else "other"]
        place = self.here if "distributed" in state else self.other
        if self.moving.port.host != place.name:
            self.moving.move(place)
        self.cloud.notify(self.router)

    def namespaces(self, state):
        distributed = {self.router.qrouter, f"fip-{self.external.id}"} if "distributed" in state else set()
        return distributed | ({self.router.snat} if "centralized" in state else set())

    def assert_traffic(self):
        self.assertEqual(
            self.moving.ipv4, tcp_source(self.moving, self.staying, self.staying.ipv4, timeout=10)
        )
        self.assertEqual(self.router.gateway.ipv4, tcp_source(self.staying, self.outside, FAR[4], timeout=10))
        self.assertEqual(self.floating.address, tcp_source(self.moving, self.outside, FAR[4], timeout=10))

    def test_every_change_between_states(self):
        current = ()
        for before, after in itertools.permutations(STATES, 2):
            if current != before:
                self.become(before)
            self.become(after)
            current = after
            self.assertEqual(self.namespaces(after), self.here.namespaces(), (before, after))
            self.assert_traffic()

    @alone
    def test_distributed_comes_and_goes_without_a_write_to_centralized(self):
        self.become(["centralized"])
        self.assert_traffic()
        with (
            Events(self.here.namespace(self.router.snat)) as events,
            Stream(self.staying, self.outside, FAR[4]) as stream,
            Pinger(self.staying, FAR[4]) as pinger,
        ):
            self.become(["centralized", "distributed"])
            self.become(["centralized"])
            stream.check()
        self.assertEqual([], events.seen)
        self.assertEqual(0, pinger.lost)

    @alone
    def test_centralized_comes_and_goes_without_a_write_to_distributed(self):
        self.become(["distributed"])
        self.assert_traffic()
        names = sorted(self.namespaces(["distributed"]))
        with (
            Events(*map(self.here.namespace, names)) as events,
            Pinger(self.outside, self.floating.address) as pinger,
        ):
            self.become(["centralized", "distributed"])
            self.become(["distributed"])
        self.assertEqual([], events.seen)
        self.assertEqual(0, pinger.lost)

    def test_a_typed_notification_changes_its_own_component_alone(self):
        self.router.hosts = ["here"]
        self.moving.move(self.here)
        self.here.components.distributed_routers_updated({}, router_ids=[self.router.id])
        self.here.settle()
        self.assertEqual(self.namespaces(["distributed"]), self.here.namespaces())
        self.here.components.centralized_routers_updated({}, router_ids=[self.router.id])
        self.here.settle()
        self.assertEqual(self.namespaces(STATES[-1]), self.here.namespaces())

        self.router.hosts = ["other"]
        self.moving.move(self.other)
        self.here.components.centralized_routers_removed({}, router_ids=[self.router.id])
        self.here.settle()
        self.assertEqual(self.namespaces(["distributed"]), self.here.namespaces())
        self.here.components.distributed_routers_removed({}, router_ids=[self.router.id])
        self.here.settle()
        self.assertEqual(set(), self.here.namespaces())

    def test_a_removal_that_the_server_does_not_confirm_removes_nothing(self):
        self.become(STATES[-1])
        with Events(*map(self.here.namespace, self.here.namespaces())) as events:
            self.here.classic.router_removed_from_agent({}, payload={"router_id": self.router.id})
            self.here.classic.router_deleted({}, router_id=self.router.id)
            self.here.classic.fipnamespace_delete_on_ext_net({}, ext_net_id=self.external.id)
            self.here.settle()
        self.assertEqual([], events.seen)
        self.assert_traffic()

    def test_a_failing_component_leaves_its_sibling_working(self):
        # Without a VRRP id the centralized component cannot be built.
        self.router.ha, self.router.overrides = True, {"ha_vr_id": None}
        self.become(STATES[-1])
        self.assertEqual(self.namespaces(["distributed"]), self.here.namespaces())
        self.assertIn("ha_vr_id", self.log.output)
        self.assertTrue(ping(self.outside, self.floating.address, timeout=10))


class StockServerTest(CloudTestCase):
    def test_a_snat_host_builds_both_components(self):
        host, external = self.cloud.host(), self.cloud.network("203.0.113.0/24")
        router = self.cloud.router(
            external, self.cloud.network("10.1.1.0/24"), hosts=[host], distributed=True
        )
        host.apply()
        self.assertEqual({router.qrouter, router.snat, f"fip-{external.id}"}, host.namespaces())
