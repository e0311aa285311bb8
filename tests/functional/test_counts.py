"""The counts that make the agent fast. Times are the benchmark's business."""

import collections
import contextlib
import sys
import threading
from pathlib import Path

from l3agent.dataplane.linux.netlink import NetlinkSocket
from lab.probes import ping
from lab.waiting import wait_for
from tests.functional.support.cloud import CloudTestCase
from tests.functional.support.kernel import Events
from tests.functional.support.switch import Switch

_NEW_ADDRESS, _NEW_ROUTE, _NEW_NEIGHBOUR, _NEW_RULE = 20, 24, 28, 32
_GET_NEIGHBOUR, _GET_RULE = 30, 34
_NFTABLES = 10 << 8
_NEW_ELEMENT, _NEW_GENERATION = _NFTABLES | 12, _NFTABLES | 15
_recorders = []


def _audit(event, arguments):
    if _recorders and event in ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"):
        _recorders[-1].append(Path(arguments[0]).name if arguments else "fork")


sys.addaudithook(_audit)


@contextlib.contextmanager
def programs_run():
    _recorders.append([])
    try:
        yield _recorders[-1]
    finally:
        _recorders.pop()


class CountsTest(CloudTestCase):
    plugin = True

    def setUp(self):
        super().setUp()
        self.host = self.cloud.host(
            DEFAULT={"enable_metadata_proxy": True}, l3agent={"metadata_shards": 2, "resync_interval": 0}
        )
        self.external = self.cloud.network("198.18.0.0/16")

    def routers(self, count, distributed=False):
        """Each has a gateway, two subnets, and a port on this host with a floating IP."""
        added = []
        for _ in range(count):
            networks = self.cloud.network("10.1.0.0/16"), self.cloud.network("10.2.0.0/16")
            added.append(
                self.cloud.router(self.external, *networks, hosts=[self.host], distributed=distributed)
            )
            added[-1].add_floating_ip(self.port(added[-1]))
        self.cloud.wire()
        return added

    def port(self, router):
        return self.neutron.port(router.interfaces[0].network, self.host)

    def everywhere(self):
        return Events(*map(self.host.namespace, self.host.namespaces()))

    def writes_of_apply(self):
        """By namespace and netlink message type. The kernel adds routes of its own to an address."""
        with self.everywhere() as events, programs_run() as programs:
            self.host.apply()
        self.assertEqual([], programs)
        return collections.Counter((name, kind) for name, kind, _ in events.seen)

    def test_a_restart_writes_nothing_and_runs_no_program(self):
        switch = self.useFixture(Switch(self.host))
        self.routers(2)
        self.routers(2, distributed=True)
        self.host.apply()
        transactions = switch.vsctl("get Open_vSwitch . next_cfg")
        self.host.restart()
        with self.everywhere() as events, programs_run() as programs:
            self.host.start_agent()
            self.host.stop()
        self.assertEqual(([], []), (events.seen, programs))
        self.assertEqual(transactions, switch.vsctl("get Open_vSwitch . next_cfg"))

    def test_new_routers_share_transactions_and_proxies(self):
        switch = self.useFixture(Switch(self.host, ovs_use_veth=True))
        self.routers(16)
        before = int(switch.vsctl("get Open_vSwitch . next_cfg"))
        with programs_run() as programs:
            self.host.apply()
        transactions = int(switch.vsctl("get Open_vSwitch . next_cfg")) - before
        self.assertEqual(48, len(switch.rows("Interface", "type")))
        self.assertIn(transactions, (1, 2))
        # How often a shard is reloaded meanwhile depends on the machine's speed.
        self.assertEqual({"haproxy"}, set(programs))
        self.assertEqual(2, len(list(self.host.state_path.rglob("metadata/*.pid"))))

    def test_a_sync_fetches_routers_in_batches(self):
        self.routers(6, distributed=True)
        calls = collections.Counter()
        self.neutron.before_call = lambda name, _: calls.update([name])
        self.neutron.rpc_get_agent_gateway_port(self.host.name, self.external.id)
        self.host.start_agent()
        fetches = {name: count for name, count in calls.items() if name.startswith(("sync_", "get_ports"))}
        self.assertEqual({"sync_centralized_routers": 1, "sync_distributed_routers": 1}, fetches)

    def test_a_check_reads_as_much_for_each_router_however_many_share_the_host(self):
        requests, exchange, totals = collections.Counter(), NetlinkSocket._exchange, []

        def counted(netlink, kind, *arguments):
            requests[kind] += threading.current_thread().name.startswith("Worker")
            return exchange(netlink, kind, *arguments)

        self.patch(NetlinkSocket, "_exchange", counted)
        for _ in range(2):
            for router in self.routers(5, distributed=True):
                router.hosts = []
            self.host.apply()
            requests.clear()
            self.assertEqual([], self.host.plan())
            totals.append(requests.copy())
        each = {kind: count / 5 for kind, count in (totals[1] - totals[0]).items()}
        # Its own rules, neighbours and proxies, and its neighbours in `fip-`. A batch shares the rules there.
        self.assertEqual((1, 3), (each[_GET_RULE], each[_GET_NEIGHBOUR]))
        self.assertLessEqual(sum(each.values()), 22)

    def test_one_more_floating_ip_is_an_address_and_one_transaction(self):
        router, _ = self.routers(2)
        for _ in range(20):
            router.add_floating_ip(self.port(router))
        outside, vm = (
            self.cloud.outside(self.external),
            self.cloud.vm(router.interfaces[0].network, self.host),
        )
        self.host.apply()
        floating_ip = router.add_floating_ip(vm)
        writes = self.writes_of_apply()
        self.assertEqual(1, writes.pop((router.qrouter, _NEW_ADDRESS)))
        self.assertEqual(1, writes.pop((router.qrouter, _NEW_GENERATION)))
        self.assertEqual({(router.qrouter, _NEW_ROUTE), (router.qrouter, _NEW_ELEMENT)}, set(writes))
        wait_for(lambda: ping(outside, floating_ip.address), "the floating IP to answer")

    def test_a_distributed_floating_ip_leaves_the_other_routers_alone(self):
        router, *_ = self.routers(4, distributed=True)
        port = self.port(router)
        self.host.apply()
        router.add_floating_ip(port)
        expected = [(router.qrouter, kind) for kind in (_NEW_RULE, _NEW_ELEMENT, _NEW_GENERATION)]
        self.assertEqual(
            dict.fromkeys([*expected, (f"fip-{self.external.id}", _NEW_ROUTE)], 1), self.writes_of_apply()
        )

    def test_one_more_port_is_one_neighbour_entry(self):
        (router,) = self.routers(1, distributed=True)
        for _ in range(100):
            self.port(router)
        self.host.apply()
        self.port(router)
        self.assertEqual({(router.qrouter, _NEW_NEIGHBOUR): 1}, self.writes_of_apply())
