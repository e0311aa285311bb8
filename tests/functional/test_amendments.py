"""Small changes that the running agent writes without a pass."""

import collections
import random
import threading

from l3agent.agent.core import reconciling
from l3agent.dataplane.linux.netlink_socket import NetlinkSocket
from l3agent.dataplane.nftables.library import Context
from l3agent.dataplane.reconciler import Reconciler
from lab.waiting import wait_for
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.sites import EXTENSIONS, PATIENT, seen_as


class AmendmentTestCase(CloudTestCase):
    plugin = True
    maxDiff = None

    def setUp(self):
        super().setUp()
        self.host = self.cloud.host(agent={"extensions": EXTENSIONS}, l3agent={"resync_interval": 0})
        self.external = self.cloud.network("198.18.0.0/16", "2001:db8:e::/64")

    def router(self, distributed=False, guests=0):
        network = self.cloud.network("10.1.0.0/16", "2001:db8:1::/64")
        router = self.cloud.router(self.external, network, hosts=[self.host], distributed=distributed)
        for _ in range(guests):
            router.add_floating_ip(self.port(router))
        return router

    def port(self, router):
        return self.neutron.port(router.interfaces[0].network, self.host)

    def notify(self, router, side=None):
        side = side or ("distributed" if router.distributed else "centralized")
        getattr(self.host.components, f"{side}_routers_updated")({}, router_ids=[router.id])
        self.host.settle()

    def tell_of(self, router, port, method="add_arp_entry"):
        for ip, subnet in port.fixed_ips.items():
            table = {"subnet_id": subnet.id, "ip_address": ip, "mac_address": port.mac}
            getattr(self.host.classic, method)({}, payload={"router_id": router.id, "arp_table": table})
            self.host.settle()


class ConfirmationTest(AmendmentTestCase):
    def test_a_pass_follows_and_finds_what_no_event_told_of(self):
        router = self.router()
        port = self.port(router)
        self.host.start_agent()
        self.host.namespace(router.qrouter).sysctl({"net/ipv4/conf/all/arp_ignore": 0})
        router.add_floating_ip(port)
        self.notify(router)
        repair = f"Repaired drift in {router.qrouter}: change sysctl net.ipv4.conf.all.arp_ignore"
        wait_for(lambda: repair in self.log.output, "the pass", PATIENT)

    def test_a_change_right_after_damage_ends_whole(self):
        router = self.router(distributed=True, guests=1)
        for damage in (("nft", "flush", "ruleset"), ("ip", "link", "del", f"rfp-{router.id[:10]}")):
            port = self.port(router)
            self.host.start_agent()
            self.host.namespace(router.qrouter).run(*damage)
            address = router.add_floating_ip(port).address
            self.notify(router)
            wait_for(lambda: not self.host.plan(), "the repair", PATIENT)
            self.assertIn(address, self.host.namespace(router.qrouter).run("nft", "list", "ruleset"))
            self.host.restart()


class WithoutPassTest(AmendmentTestCase):
    """No pass comes to put a wrong amendment right."""

    def setUp(self):
        super().setUp()
        self.patch(reconciling, "_CONFIRM_WITHIN", 3600)
        self.patch(reconciling.Reconciling, "_until_check", lambda *_: 3600)
        self.counts, self._counting = collections.Counter(), threading.local()
        self._count_calls()

    def _count_calls(self):
        amend, reconcile = Reconciler.amend, Reconciler.reconcile
        exchange, listing = NetlinkSocket._exchange, Context.list

        def counted_amend(*arguments):
            self._counting.on = True
            try:
                return amend(*arguments)
            finally:
                self._counting.on = False
                self.counts["amendments"] += 1

        def counted_reconcile(engine, jobs, dry_run, patience):
            self.counts["passes"] += 0 if dry_run else len(jobs)
            return reconcile(engine, jobs, dry_run, patience)

        def counted_exchange(*arguments):
            on = getattr(self._counting, "on", False)
            self.counts["requests"] += on
            for reply in exchange(*arguments):
                self.counts["objects read"] += on and reply[1] is not None
                yield reply

        def counted_listing(*arguments, **keywords):
            self.counts["nftables listings"] += 1
            return listing(*arguments, **keywords)

        self.patch(Reconciler, "amend", counted_amend)
        self.patch(Reconciler, "reconcile", counted_reconcile)
        self.patch(NetlinkSocket, "_exchange", counted_exchange)
        self.patch(Context, "list", counted_listing)

    def cost_of(self, change):
        self.counts.clear()
        change()
        return dict(+self.counts)

    def cost_of_a_floating_ip(self, router, port):
        router.add_floating_ip(port)
        return self.cost_of(lambda: self.notify(router))

    def test_a_floating_ip_costs_the_same_on_a_router_of_any_size(self):
        routers = [self.router(guests=count) for count in (1, 200)]
        self.host.start_agent()
        costs = [self.cost_of_a_floating_ip(router, self.port(router)) for router in routers]
        self.assertEqual([{"amendments": 1, "requests": 5, "objects read": 4}] * 2, costs)

    def test_a_distributed_floating_ip_costs_the_same_beside_any_number_of_routers(self):
        costs = []
        for others in (0, 10):
            router, *_ = (self.router(distributed=True, guests=1) for _ in range(1 + others))
            port = self.port(router)
            self.host.restart()
            self.host.start_agent()
            costs.append(self.cost_of_a_floating_ip(router, port))
        self.assertEqual([{"amendments": 1, "requests": 7, "objects read": 13}] * 2, costs)

    def test_a_port_costs_the_same_on_a_subnet_of_any_size(self):
        routers = [self.router(distributed=True) for _ in range(2)]
        for router in (routers[0], *[routers[1]] * 200):
            self.port(router)
        self.host.start_agent()
        costs = [self.cost_of(lambda r=router: self.tell_of(r, self.port(r))) for router in routers]
        self.assertEqual([{"amendments": 2, "requests": 6, "objects read": 2}] * 2, costs)

    def test_a_new_floating_ip_carries_traffic_and_is_reported(self):
        routers, outside = [self.router(), self.router(distributed=True)], self.cloud.outside(self.external)
        guests = [self.cloud.vm(router.interfaces[0].network, self.host) for router in routers]
        self.host.start_agent()
        self.counts.clear()
        for router, guest in zip(routers, guests, strict=True):
            floating_ip = router.add_floating_ip(guest)
            self.notify(router)
            self.assertEqual(floating_ip.address, seen_as(guest, outside, FAR[4]))
            self.assertEqual("198.18.0.1", seen_as(outside, guest, floating_ip.address))
            wait_for(lambda ip=floating_ip: ip.status == "ACTIVE", "its status", PATIENT)
        self.assertEqual((2, 0), (self.counts["amendments"], self.counts["passes"]))

    def test_random_amendments_leave_nothing_to_do(self):
        chance, routers = random.Random(0), [self.router(), self.router(distributed=True)]
        ports = {router: [self.port(router)] for router in routers}
        self.host.start_agent()
        self.counts.clear()
        for number in range(60):
            router, luck = chance.choice(routers), chance.random()
            port = chance.choice(ports[router])
            if luck < 0.3:
                ports[router].append(self.port(router))
                self.tell_of(router, ports[router][-1])
            elif luck < 0.45:
                port.mac = f"fa:16:3f:00:00:{number:02x}"
                self.tell_of(router, port)
            elif (
                luck < 0.55
                and port is not ports[router][0]
                and all(ip.port is not port for ip in router.floating_ips)
            ):
                ports[router].remove(port)
                self.neutron.ports.remove(port)
                self.tell_of(router, port, "del_arp_entry")
            elif luck < 0.85:
                router.add_floating_ip(port)
                self.notify(router)
            else:
                router.routes.append((f"172.16.{number}.0/24", port.ipv4))
                self.notify(router)
                if router.distributed:
                    self.notify(router, "centralized")
            self.assertEqual([], self.host.plan(), number)
        self.assertEqual(0, self.counts["passes"])
