"""The agent against a server that is late, slow, away or wrong."""

import json
import threading

from l3agent.errors import ServerError, ServerTimeout, ServerUnreachable
from lab.traffic import Pinger
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.commands import l3agent
from tests.functional.support.kernel import Events, host_state
from tests.functional.support.sites import PATIENT, seen_as
from tests.tiers import alone


class Gate:
    """Holds the first call that `matches`, until it is opened."""

    def __init__(self, test, matches):
        self._matches, self._reached, self._opened = matches, threading.Event(), threading.Event()
        test.addCleanup(self.open)

    def __call__(self, name, arguments):
        if self._matches(name, arguments) and not self._reached.is_set():
            self._reached.set()
            self._opened.wait(60)

    def wait_until_reached(self):
        wait_for(self._reached.is_set, "the call", PATIENT)

    def open(self):
        self._opened.set()


def is_sync(name, _=None):
    return name.startswith("sync_")


class SyncTestCase(CloudTestCase):
    def setUp(self):
        super().setUp()
        self.host = self.cloud.host(agent={"report_interval": 0.2})
        self.external, self.red = self.cloud.network("203.0.113.0/24"), self.cloud.network("10.1.1.0/24")
        self.router = self.cloud.router(self.external, self.red, hosts=[self.host])
        self.calls = []
        self.neutron.before_call = lambda name, arguments: self.calls.append((name, arguments))

    def bare_routers(self, count):
        return [self.cloud.router(None, hosts=[self.host]) for _ in range(count)]

    def fetches(self):
        return [arguments["router_ids"] for name, arguments in self.calls if is_sync(name)]

    def wait_for_routers(self, *routers):
        wait_equal({router.qrouter for router in routers}, self.host.namespaces, "the namespaces", 60)

    def addresses(self):
        return self.host.namespace(self.router.edge).addresses()


class OrderTest(SyncTestCase):
    def test_a_notified_router_overtakes_a_full_sync_whose_batches_are_programmed_as_they_come(self):
        self.host.configure({"l3agent": {"sync_batch_size": 2}})
        others = self.bare_routers(5)
        self.neutron.after_call = gate = Gate(
            self, lambda n, a: is_sync(n) and others[-1].id in a["router_ids"]
        )
        self.host.start_agent(wait=False)
        gate.wait_until_reached()
        (urgent,) = self.bare_routers(1)
        self.host.classic.router_added_to_agent({}, payload=[urgent.id])
        self.wait_for_routers(self.router, urgent, *others[:3])
        self.assertFalse(self.host.agent.synced)
        gate.open()
        self.wait_for_routers(self.router, urgent, *others)

    def test_a_burst_is_merged(self):
        self.host.start_agent()
        self.calls.clear()
        self.neutron.after_call = gate = Gate(self, is_sync)
        self.host.classic.routers_updated({}, routers=[self.router.id])
        gate.wait_until_reached()
        floating = self.router.add_floating_ip(self.neutron.port(self.red))
        for _ in range(50):
            self.host.classic.routers_updated({}, routers=[{"id": self.router.id}, "not an id"])
        gate.open()
        self.host.settle()
        # The third is for the messages that no change has explained.
        self.assertEqual([[self.router.id]] * 3, self.fetches())
        self.assertIn(floating.address, self.addresses())

    def test_a_reply_from_before_a_deletion_does_not_bring_the_router_back(self):
        self.host.apply()
        self.neutron.after_call = gate = Gate(self, is_sync)
        self.host.start_agent(wait=False)
        gate.wait_until_reached()
        self.neutron.routers.clear()
        self.host.classic.router_deleted({}, router_id=self.router.id)
        self.wait_for_routers()
        gate.open()
        self.host.wait_until_synced(PATIENT)
        self.host.settle()
        self.assertEqual({"taps": []}, host_state(self.host))
        self.assertNotIn("add namespace", self.log.output)

    def test_an_older_reply_does_not_undo_a_newer_one(self):
        self.neutron.after_call = gate = Gate(self, is_sync)
        self.host.start_agent(wait=False)
        gate.wait_until_reached()
        floating = self.router.add_floating_ip(self.neutron.port(self.red))
        self.host.classic.routers_updated({}, routers=[self.router.id])
        self.wait_for_routers(self.router)
        gate.open()
        self.host.settle()
        self.assertIn(floating.address, self.addresses())

    def test_an_mtu_change_reaches_a_port_that_is_being_added(self):
        self.host.start_agent()
        blue = self.cloud.network("10.1.2.0/24")
        port = self.router.add_interface(blue)
        self.neutron.after_call = gate = Gate(self, is_sync)
        self.host.classic.routers_updated({}, routers=[self.router.id])
        gate.wait_until_reached()
        blue.mtu = 1400
        self.host.classic.network_update({}, network={"id": blue.id})
        gate.open()
        self.host.settle()
        self.assertEqual(
            1400, self.host.namespace(self.router.edge).show(f"link show {port.device('qr')}")[0]["mtu"]
        )

    def test_an_ha_router_that_loses_its_ha_port_goes(self):
        self.router.ha = True
        self.host.start_agent()
        self.router.overrides = {"_ha_interface": None}
        self.cloud.notify(self.router)
        self.assertEqual({"taps": []}, host_state(self.host))
        self.assertEqual(
            [], [path for path in self.host.state_path.rglob("*") if self.router.id in path.name]
        )


class StartTest(SyncTestCase):
    @alone
    def test_the_sweep_removes_what_has_left_and_nothing_else(self):
        other = self.cloud.host("net2")
        moved, bare_ha = (
            self.cloud.router(
                external, self.cloud.network("10.2.0.0/24"), hosts=[self.host], distributed=True, ha=ha
            )
            for external, ha in ((self.external, False), (None, True))
        )
        (deleted,) = self.bare_routers(1)
        outside, guest = (
            self.cloud.outside(self.external),
            self.cloud.vm(moved.interfaces[0].network, self.host),
        )
        floating = moved.add_floating_ip(guest)
        self.host.apply()
        self.host.restart()
        for name in ("qdhcp-1", "qrouter-by-hand"):
            self.host.run("ip", "netns", "add", name)
        before = self.host.namespaces()
        moved.hosts = [other.name]
        self.neutron.routers.remove(deleted)
        self.assertEqual(floating.address, seen_as(guest, outside, FAR[4]))
        with Pinger(outside, floating.address) as pinger:
            self.host.start_agent()
        self.assertEqual(before - {moved.snat, deleted.qrouter}, self.host.namespaces())
        self.assertIn(bare_ha.snat, self.host.namespaces())
        self.assertEqual(0, pinger.lost)

    def test_a_router_that_only_the_list_lacks_is_kept(self):
        """As on the target of a live migration."""
        self.host.apply()
        self.patch(self.neutron, "rpc_get_router_ids", lambda host: [])
        with Events(self.host.namespace(self.router.edge)) as events:
            self.host.start_agent()
        self.assertEqual(({self.router.qrouter}, []), (self.host.namespaces(), events.seen))

    def test_it_registers_as_the_stock_agent_before_it_asks_for_routers(self):
        self.host.start_agent()
        self.assertEqual("report_state", self.calls[0][0])
        states = lambda: [state for name, state in self.neutron.reports if name == "report_state"]  # noqa: E731
        wait_for(lambda: states()[-1]["configurations"]["routers"] == 1, "a later heartbeat", PATIENT)
        first, last = states()[0], states()[-1]
        identity = {
            "agent_type": "L3 agent",
            "binary": "neutron-l3-agent",
            "host": "net1",
            "topic": "l3_agent",
        }
        self.assertEqual(identity, {key: last[key] for key in identity})
        self.assertEqual((True, None), (first["start_flag"], last.get("start_flag")))

    def test_ha_ports_are_rewired_after_a_reboot_and_not_after_a_restart(self):
        self.router.ha = True
        for _ in range(2):
            self.host.restart()
            self.host.start_agent()
        self.assertEqual(1, self.neutron.reports.count(("update_all_ha_network_port_statuses", "net1")))

    def test_stopping_leaves_the_routers_unless_told_otherwise(self):
        self.router.distributed = True
        self.host.start_agent()
        self.host.configure({"DEFAULT": {"cleanup_on_shutdown": True}})
        self.assertEqual(3, len(self.host.namespaces()))
        self.host.start_agent()
        self.host.stop()
        self.assertEqual({"taps": []}, host_state(self.host))


class OutageTest(SyncTestCase):
    def go_away(self, error=ServerUnreachable):
        def fail(name, arguments):
            self.calls.append((name, arguments))
            raise error(f"{name}: the server is away")

        self.calls.clear()
        self.neutron.before_call = fail

    def come_back(self):
        self.calls.clear()
        self.neutron.before_call = lambda name, arguments: self.calls.append((name, arguments))

    @alone
    def test_changes_during_an_outage_are_applied_after_it_with_no_new_notification(self):
        outside, guest = self.cloud.outside(self.external), self.cloud.vm(self.red, self.host)
        (deleted,) = self.bare_routers(1)
        self.host.start_agent()
        self.assertEqual(self.router.gateway.ipv4, seen_as(guest, outside, FAR[4]))
        with Events(self.host.namespace(self.router.edge)) as events, Pinger(guest, FAR[4]) as pinger:
            self.go_away()
            floating = self.router.add_floating_ip(self.neutron.port(self.red))
            self.neutron.routers.remove(deleted)
            (unannounced,) = self.bare_routers(1)
            self.host.classic.routers_updated({}, routers=[self.router.id])
            self.host.classic.router_deleted({}, router_id=deleted.id)
            wait_for(lambda: len(self.fetches()) >= 4, "several retries", 60)
            self.assertEqual({self.router.qrouter, deleted.qrouter}, self.host.namespaces())
        self.assertEqual(([], 0), (events.seen, pinger.lost))
        self.come_back()
        self.wait_for_routers(self.router, unannounced)
        wait_for(lambda: floating.status == "ACTIVE", "the floating IP", PATIENT)

    def test_with_no_server_the_agent_waits_and_sweeps_nothing(self):
        self.host.apply()
        self.neutron.routers.clear()
        self.go_away(ServerTimeout)
        self.host.start_agent(wait=False)
        wait_for(lambda: len(self.calls) >= 3, "several heartbeats", PATIENT)
        self.assertEqual(({self.router.qrouter}, False), (self.host.namespaces(), self.host.agent.synced))
        self.come_back()
        self.wait_for_routers()

    def test_revival_and_agent_updates_cause_a_full_sync(self):
        self.host.start_agent()
        self.router.hosts = []
        self.neutron.heartbeat_reply = "revived"
        self.wait_for_routers()
        self.router.hosts = [self.host.name]
        self.host.classic.agent_updated({}, payload={"admin_state_up": True})
        self.wait_for_routers(self.router)

    def test_batches_shrink_and_a_router_that_makes_the_server_raise_is_isolated(self):
        self.neutron.routers.clear()
        routers = self.bare_routers(70)
        bad, answered = routers[17], []

        def slow_server(name, arguments):
            if is_sync(name) and len(arguments["router_ids"] or routers) > 40:
                raise ServerTimeout("sync_routers: no answer")
            if is_sync(name) and bad.id in arguments["router_ids"]:
                raise ServerError("sync_routers: the server raised KeyError")
            answered.extend(arguments["router_ids"] if is_sync(name) else ())

        self.neutron.before_call = slow_server
        self.host.start_agent(wait=False)
        self.host.wait_until_synced(120)
        good = [router for router in routers if router is not bad]
        self.assertEqual({router.qrouter for router in good}, self.host.namespaces())
        self.assertEqual(sorted(router.id for router in good), sorted(answered))
        self.assertIn(f"Will fetch router {bad.id} again", self.log.output)
        self.come_back()
        self.wait_for_routers(*routers)

    def test_the_resync_heals_lost_notifications_and_schedules_nothing(self):
        for self.neutron.plugin in (False, True):
            (deleted,) = self.bare_routers(1)
            self.host.configure({"l3agent": {"resync_interval": 0.3}})
            self.host.start_agent()
            self.calls.clear()
            with self.neutron.lock:
                floating = self.router.add_floating_ip(self.neutron.port(self.red))
                self.neutron.routers.remove(deleted)
                self.bare_routers(1)
            self.wait_for_routers(*self.neutron.routers)
            wait_for(lambda: floating.address in self.addresses(), "the floating IP", PATIENT)  # noqa: B023
            self.assertEqual(
                [], [c for c in self.calls if c[0] == "get_router_ids" or c[1].get("auto_schedule")]
            )


class BadInputTest(SyncTestCase):
    def test_a_malformed_router_keeps_its_last_good_state_and_the_others_go_on(self):
        self.router.distributed = True
        self.host.start_agent()
        built = self.host.namespaces()
        port = self.router.interfaces[0].describe() | {"mac_address": "fa:16:3e; flush ruleset"}
        self.router.overrides = {"_interfaces": [port]}
        with Events(*map(self.host.namespace, built)) as events:
            for restarted in (False, True):
                (good,) = self.bare_routers(1)
                if restarted:
                    self.host.restart()
                    self.host.start_agent(wait=False)
                    self.host.wait_until_synced(PATIENT)
                else:
                    self.host.classic.routers_updated({}, routers=[self.router.id, good.id])
                built.add(good.qrouter)
                wait_equal(built, self.host.namespaces, "the good router", PATIENT)
        self.assertEqual([], events.seen)
        self.assertIn(
            f"router {self.router.id}: 'fa:16:3e; flush ruleset' is not a MAC address", self.log.output
        )
        self.assertIn("_interfaces[0].mac_address", self.log.output)

    def test_a_reply_that_is_no_list_or_has_a_router_without_an_id_removes_nothing(self):
        self.host.start_agent()
        for reply, complaint in (
            (None, "expected a list"),
            ([{"name": "who"}], "missing required field `id`"),
        ):
            self.patch(self.neutron, "rpc_sync_routers", lambda host, router_ids, reply=reply: reply)
            self.host.classic.router_deleted({}, router_id=self.router.id)
            wait_for(lambda complaint=complaint: complaint in self.log.output, "the complaint", PATIENT)
            self.assertEqual({self.router.qrouter}, self.host.namespaces())

    def test_a_compute_host_ignores_a_legacy_router_that_it_is_sent(self):
        compute = self.cloud.host("cmp1", "dvr")
        self.router.hosts = ["cmp1"]
        compute.start_agent()
        self.assertEqual(set(), compute.namespaces())


class StatusTest(SyncTestCase):
    def test_floating_ip_statuses(self):
        floating = self.router.add_floating_ip(self.neutron.port(self.red))
        self.host.start_agent()
        wait_equal("ACTIVE", lambda: floating.status, "the status", PATIENT)

        self.host.restart()
        self.neutron.reports.clear()
        self.host.start_agent()
        # Another host's late word is corrected by the next fetch, and nothing else is reported.
        floating.status = "DOWN"
        self.cloud.notify(self.router)
        wait_equal("ACTIVE", lambda: floating.status, "the status", PATIENT)
        reports = [report for name, report in self.neutron.reports if name == "update_floatingip_statuses"]
        self.assertEqual([{floating.id: "ACTIVE"}], reports)

        # A device of that name is in the way of a new port, which this floating IP does not need.
        self.router.add_interface(self.cloud.network("10.1.2.0/24"))
        self.cloud.wire()
        blocker = f"tap{self.router.interfaces[-1].id[:11]}"
        self.host.netns.ip(f"link add {blocker} type bridge")
        behind_it = self.router.add_floating_ip(self.neutron.port(self.router.interfaces[-1].network))
        self.host.classic.routers_updated({}, routers=[self.router.id])
        wait_equal("ERROR", lambda: behind_it.status, "the status", PATIENT)
        self.assertEqual("ACTIVE", floating.status)
        self.host.netns.ip(f"link delete {blocker}")
        wait_equal("ACTIVE", lambda: behind_it.status, "the retry", 60)

        floating.port = None
        self.cloud.notify(self.router)
        wait_equal("DOWN", lambda: floating.status, "the status", PATIENT)


class ProtocolTest(SyncTestCase):
    @alone
    def test_the_agent_follows_the_server_from_stock_to_plugin_and_back(self):
        compute = self.cloud.host("cmp1", "dvr")
        self.router.distributed = True
        outside, guest = self.cloud.outside(self.external), self.cloud.vm(self.red, compute)
        self.host.configure({"l3agent": {"agent_gateway_port_grace": 0}})
        compute.apply()
        self.host.start_agent()
        both = self.host.namespaces()
        self.assertEqual(self.router.gateway.ipv4, seen_as(guest, outside, FAR[4]))
        with Pinger(guest, FAR[4]) as pinger:
            self.neutron.plugin = True
            self.neutron.heartbeat_reply = "revived"
            wait_equal({self.router.snat}, self.host.namespaces, "the distributed component to go", PATIENT)
            wait_for(
                lambda: ("net1", self.external.id) not in self.neutron.agent_gateways, "the release", PATIENT
            )
            # In a mixed pool, any call may reach a stock worker.
            self.neutron.plugin = False
            self.cloud.notify(self.router)
            self.assertEqual(both, self.host.namespaces())
        self.assertEqual(0, pinger.lost)

    def resync_often(self):
        self.host.configure({"l3agent": {"resync_interval": 0.05}})
        return self.host.start_agent(wait=False)

    def wait_for_resyncs(self, count):
        self.calls.clear()
        wait_for(lambda: self.fetches().count(None) >= count, "resyncs", PATIENT)

    def test_resyncs_ask_a_stock_server_nothing_that_it_refuses_and_still_find_the_plugin(self):
        agent = self.resync_often()
        self.wait_for_resyncs(3)
        self.assertEqual([], self.neutron.refused)
        self.neutron.plugin = True
        wait_for(lambda: agent.core.has_plugin, "the plugin to be found", PATIENT)


class InternalOnly:
    def setUp(self):
        super().setUp()
        self.host.configure({"DEFAULT": {"handle_internal_only_routers": False}})

    def test_a_router_is_here_only_while_it_has_a_gateway(self):
        blue = self.cloud.network("10.2.2.0/24")
        distributed = self.cloud.router(self.external, blue, hosts=[self.host], distributed=True)
        routers = {self.router: self.cloud.vm(self.red), distributed: self.cloud.vm(blue, self.host)}
        outside = self.cloud.outside(self.external)
        for router in routers:
            router.set_gateway(None)
        self.host.start_agent()
        self.assertEqual(set(), self.host.namespaces())
        for router in routers:
            router.set_gateway(self.external)
        self.cloud.notify(*routers)
        for router, guest in routers.items():
            self.assertEqual(router.gateway.ipv4, seen_as(guest, outside, FAR[4]))
            router.set_gateway(None)
        self.cloud.notify(*routers)
        self.wait_for_routers()


class InternalOnlyWithPluginTest(InternalOnly, SyncTestCase):
    plugin = True


class InternalOnlyTest(InternalOnly, SyncTestCase):
    def test_plan_and_apply_remove_a_router_that_has_lost_its_gateway(self):
        self.host.stop()
        saved = self.cloud.directory / "saved"
        saved.mkdir()

        def run(command):
            replies = self.neutron.rpc_sync_routers(self.host.name, None)
            (saved / "sync_routers.json").write_text(json.dumps(replies))
            return l3agent(self.host, command, saved).returncode, self.host.namespaces()

        self.assertEqual((0, {self.router.qrouter}), run("apply"))
        self.router.set_gateway(None)
        self.assertEqual((1, {self.router.qrouter}), run("plan"))
        self.assertEqual((0, set()), run("apply"))
        self.assertEqual((0, set()), run("plan"))
