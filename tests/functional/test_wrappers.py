"""The supervisor's tests again, with the daemons in side containers as Kolla starts them."""

import os
import tempfile

import fixtures
from msgspec.structs import replace
from testtools import content

from l3agent import files
from l3agent.features.radvd.feature import RadvdSettings
from tests.functional import handmade, test_metadata_proxy, test_supervisor, test_supervisor_takeover
from tests.functional.handmade import ADVERTS, eventually
from tests.functional.support import wrappers


class Wrapped(handmade.SupervisorTestCase):
    # A master and its worker.
    haproxy_processes = 2

    def setUp(self):
        super().setUp()
        self.engine = self.enterContext(tempfile.TemporaryDirectory(dir="/run", ignore_cleanup_errors=True))
        wrappers.install(self.engine, self.engine)
        self.addOnException(
            lambda _: self.addDetail(
                "containers", content.text_content(files.read(f"{self.engine}/log") or "")
            )
        )
        self.useFixture(fixtures.EnvironmentVariable("PATH", f"{self.engine}:{os.environ['PATH']}"))

    def wait_for_containers(self, *programs):
        eventually(lambda: wrappers.containers(self.engine) == sorted(programs), f"containers of {programs}")


@handmade.only(
    "test_daemons_are_adopted_after_a_restart_and_leave_nothing_when_removed",
    "test_daemons_follow_a_namespace_that_was_made_anew",
    "test_refused_configs_replace_nothing",
)
class SupervisorTest(test_supervisor.SupervisorTest, Wrapped):
    def test_configs_change_in_the_same_containers(self):
        before = self.start_everything()
        adverts = (replace(ADVERTS[0], mtu=1400),)
        self.apply(self.one.wanted(adverts, metadata_proxy=True, vrrp=test_supervisor.MORE))
        eventually(lambda: self.one.has("10.0.8.1"), "the reload")
        self.assertIn(
            "1400", files.read(f"{self.settings.of(RadvdSettings).confs_path}/{self.one.id}.radvd.conf")
        )
        self.assertEqual(self.one.id, self.one.served_as())
        self.assertEqual(before, self.each_once())
        self.wait_for_containers("haproxy", "keepalived", "radvd")

    def test_a_drain_can_end_while_the_container_still_has_its_name(self):
        self.start_everything()
        for drained in (True, False):
            self.daemons.ha.set_drained(self.one.name, drained)
        eventually(lambda: self.one.has("10.0.9.1"), "promotion")

    def test_the_trial_goes_through_the_wrappers(self):
        findings = {finding.check: finding for finding in self.try_daemons()}
        self.assertEqual({"ok"}, {finding.level for finding in findings.values()}, findings)
        wrapped = {name for name, finding in findings.items() if "(a wrapper)" in finding.text}
        self.assertEqual(set(wrappers.FOREGROUND), wrapped)
        self.wait_for_containers()


@handmade.only(
    "test_reloads_drop_no_request",
    "test_a_namespace_deleted_by_hand_does_not_keep_out_a_new_router",
    "test_a_port_that_is_taken_fails_only_its_router",
    "test_a_refused_config_leaves_the_old_process_serving",
    "test_a_lost_control_socket_or_record_costs_no_request",
    "test_takeover_and_hand_back_drop_no_request",
)
class MetadataProxyTest(test_metadata_proxy.MetadataProxyTest, Wrapped):
    def test_no_container_stays_in_a_namespace_that_has_left(self):
        leaving, staying = sorted((self.router(), self.router()), key=lambda router: router.name)
        self.serve(leaving, staying)
        with self.no_request_fails(staying):
            self.remove(leaving.name)
        self.wait_for_containers("haproxy")
        self.assertEqual([], [name for name in os.listdir(self.engine) if leaving.name in name])


@handmade.only("test_takeover_and_hand_back_take_no_address_or_route_away")
class TakeoverTest(test_supervisor_takeover.TakeoverTest, Wrapped):
    pass
