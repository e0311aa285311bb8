"""Extensions that others wrote against neutron-lib."""

import sys
import textwrap
from pathlib import Path

import fixtures
from oslo_config import cfg

from l3agent.agent import extensions
from l3agent.errors import ConfigError
from lab.waiting import wait_equal
from tests.functional.support.cloud import CloudTestCase
from tests.functional.support.sites import PATIENT

SOURCE = """
    import os, threading
    from neutron_lib.agent import l3_extension

    events = []

    class Recorder(l3_extension.L3AgentExtension):
        def consume_api(self, api): self.api = api
        def initialize(self, connection, driver_type): events.append(("initialize", driver_type))
        def note(self, hook, context, router):
            info = self.api.get_router_info(router["id"])
            built = os.path.exists("/run/netns/" + info.ns_name)
            events.append((hook, router["name"], context.is_admin and built))
        def add_router(self, context, data): self.note("add", context, data)
        def update_router(self, context, data): self.note("update", context, data)
        def delete_router(self, context, data): self.note("delete", context, data)
        def ha_state_change(self, context, data): events.append(("ha", data["state"], data["host"]))
        def update_network(self, context, data): pass

    class Vandal(Recorder):
        def initialize(self, connection, driver_type): pass
        def note(self, hook, context, router):
            router.clear()
            raise RuntimeError("no luck")
        def ha_state_change(self, context, data): raise RuntimeError("no luck")

    gate = threading.Event()

    class Sluggard(Recorder):
        def note(self, hook, context, router):
            if hook == "delete": gate.wait(60)

    class Insider(Recorder):
        def initialize(self, connection, driver_type): self.api.register_router(["ha"], object)

    class Importer(Recorder):
        def initialize(self, connection, driver_type): import neutron.no_such_module
"""


class ThirdPartyTest(CloudTestCase):
    def setUp(self):
        super().setUp()
        site = Path(self.useFixture(fixtures.TempDir()).path)
        (site / "acme.py").write_text(textwrap.dedent(SOURCE))
        (site / "acme-1.dist-info").mkdir()
        (site / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
        entries = [
            f"{name.lower()} = acme:{name}"
            for name in ("Recorder", "Vandal", "Sluggard", "Insider", "Importer")
        ]
        (site / "acme-1.dist-info/entry_points.txt").write_text(
            "\n".join(["[neutron.agent.l3.extensions]", *entries])
        )
        self.useFixture(fixtures.PythonPathEntry(str(site)))
        self.addCleanup(sys.modules.pop, "acme", None)
        # neutron-lib's contexts read the global options, which `l3agent run` would have loaded.
        cfg.CONF([], default_config_files=[])
        self.addCleanup(cfg.CONF.clear)

    def test_each_gets_every_event_and_one_that_raises_harms_nothing(self):
        host = self.cloud.host(
            agent={"extensions": "vandal,recorder"}, l3agent={"ha_vrrp_fast_advert_int": 0.1}
        )
        router = self.cloud.router(None, self.cloud.network("10.1.1.0/24"), hosts=[host], name="one", ha=True)
        host.start_agent()
        events = sys.modules["acme"].events
        wait_equal(("ha", "primary", "net1"), lambda: events[-1], "the promotion", PATIENT)
        router.name = "two"
        self.cloud.notify(router)
        self.neutron.routers.clear()
        self.cloud.notify(router)
        expected = [
            ("initialize", "dvr_snat"),
            ("add", "one", True),
            ("update", "two", True),
            ("delete", "two", True),
        ]
        wait_equal(expected, lambda: [event for event in events if event[0] != "ha"], "the events", PATIENT)
        self.assertEqual(set(), host.namespaces())
        self.assertIn("Extension vandal failed in add_router", self.log.output)

    def test_a_slow_one_delays_only_the_removal_that_it_is_told_of(self):
        self.patch(extensions, "_TIMEOUT", 600)
        host = self.cloud.host(agent={"extensions": "sluggard"})
        doomed = self.cloud.router(None, hosts=[host])
        host.start_agent()
        self.addCleanup((gate := sys.modules["acme"].gate).set)
        self.neutron.routers.clear()
        new = self.cloud.router(None, hosts=[host])
        for router in (doomed, new):
            self.cloud.notify(router)
        self.assertEqual({doomed.qrouter, new.qrouter}, host.namespaces())
        gate.set()
        wait_equal({new.qrouter}, host.namespaces, "the removal", PATIENT)

    def test_one_that_cannot_work_stops_the_start(self):
        host = self.cloud.host()
        for name in ("insider", "importer", "fwaas", "nonesuch"):
            host.configure({"agent": {"extensions": name}})
            error = self.assertRaises(ConfigError, host.start_agent)
            self.assertIn(
                "no extension is called 'nonesuch'" if name == "nonesuch" else f"{name} needs", str(error)
            )
