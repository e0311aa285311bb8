"""Random histories: whatever happens, the host and all that the server was told end up right."""

import logging
import os

import fixtures

from l3agent.agent import fetch_scheduler
from l3agent.agent.fetch_queue import FetchQueue
from l3agent.agent.host_events import HostEvents
from l3agent.agent.inbox import NotificationInbox, Polling
from l3agent.agent.pass_scheduler import PassScheduler
from l3agent.agent.status_reports import FeatureReports, FloatingIpReports, HaReports, StatusSender
from l3agent.agent.sync import Sync
from l3agent.agent.tracker import Tracker
from l3agent.dataplane import drift
from l3agent.features import registry
from tests.unit.simulation.story import Story
from tests.unit.simulation.world import SimulationTestCase

# The part `seeds` of the release tier plays 2,000.
SEEDS = int(os.environ.get("SIMULATION_SEEDS", 300))


class HistoriesTestCase(SimulationTestCase):
    def setUp(self):
        super().setUp()
        logging.getLogger("l3agent").setLevel(logging.CRITICAL)

    def faults(self, seeds, **options):
        for seed in seeds:
            self.ids.seed(seed)
            yield from (f"seed {seed}: {fault}" for fault in Story(seed, **options).play())


class EvenSeedsTest(HistoriesTestCase):
    """Two classes, so that two workers share the seeds."""

    def test_every_feature_is_on(self):
        story = Story(0)
        features = registry.features(story.host_settings, story.world.conf)
        # The metadata proxy has no service half to turn on.
        self.assertEqual(["metadata"], [feature.name for feature in features if not feature.is_on()])

    def test_histories(self):
        self.assertEqual([], list(self.faults(range(0, SEEDS, 2))))


class OddSeedsTest(HistoriesTestCase):
    def test_histories(self):
        self.assertEqual([], list(self.faults(range(1, SEEDS, 2))))


def _nothing(*arguments, **keywords):
    pass


class MutationTest(HistoriesTestCase):
    """The histories can fail: each of these faults, put into the agent, shows in some."""

    def assert_caught(self, owner, name, replacement=_nothing):
        with fixtures.MockPatchObject(owner, name, replacement):
            # The retries of a dead topic take long to play, and mend much.
            seed = next((seed for seed in range(2000) if any(self.faults([seed], topics=()))), None)
        self.assertIsNotNone(seed)
        self.assertEqual([], list(self.faults([seed], topics=())), "it fails without the fault too")

    def test_ignoring_notifications(self):
        self.assert_caught(NotificationInbox, "updated")

    def test_ignoring_removals(self):
        self.assert_caught(NotificationInbox, "removed")

    def test_ignoring_the_features_messages(self):
        self.assert_caught(NotificationInbox, "touched")

    def test_not_polling_for_the_firewalls_silent_changes(self):
        self.assert_caught(Polling, "start")

    def test_not_reporting_the_features_statuses(self):
        self.assert_caught(FeatureReports, "reconciled")

    def test_ignoring_arp_updates(self):
        self.assert_caught(Tracker, "change_neighbour")

    def test_losing_an_arp_update_that_comes_during_a_fetch(self):
        self.assert_caught(fetch_scheduler, "with_neighbour", lambda info, update, present: info)

    def test_letting_an_older_reply_undo_a_newer_one(self):
        self.assert_caught(FetchQueue, "supersede")

    def test_not_catching_up_after_a_lost_connection(self):
        made = Sync.contact_made
        self.assert_caught(Sync, "contact_made", lambda self, how: how == "reconnected" or made(self, how))

    def test_not_retrying_a_failed_pass(self):
        self.assert_caught(PassScheduler, "_record_failure")

    def test_ignoring_the_kernels_events(self):
        self.assert_caught(HostEvents, "_disturbed")

    def test_letting_an_event_overwrite_the_last_one_about_its_device(self):
        self.assert_caught(drift._Events, "add", lambda self, test, program: setattr(self, "tests", [test]))

    def test_dropping_an_event_about_a_port_whose_first_pass_is_going_on(self):
        add = drift.DriftDetector.add
        self.assert_caught(
            drift.DriftDetector, "add", lambda self, *event: (add(self, *event), self._unowned.clear())
        )

    def test_ignoring_an_overflow_of_events(self):
        self.assert_caught(drift.DriftDetector, "events_lost")

    def test_waiting_for_the_passes_of_a_dataplane_that_has_died(self):
        self.assert_caught(PassScheduler, "process_ended")

    def test_letting_the_last_router_that_had_a_floating_ip_report_it_down(self):
        leave = FloatingIpReports._leave

        def forgetful(self, name, before, staying, listed):
            for id_ in before.floating_ips.keys() - staying if before else ():
                self._holders[id_] = [name]
            leave(self, name, before, staying, listed)

        self.assert_caught(FloatingIpReports, "_leave", forgetful)

    def test_ignoring_ha_transitions(self):
        self.assert_caught(HaReports, "ha_role_heard")

    def test_forgetting_an_ha_report_that_failed(self):
        self.assert_caught(HaReports, "_failed", lambda self, error: self._sent({}))

    def test_forgetting_a_status_report_that_failed(self):
        finished = StatusSender._finished
        self.assert_caught(
            StatusSender, "_finished", lambda self, router, sent, _: finished(self, router, sent, None)
        )
