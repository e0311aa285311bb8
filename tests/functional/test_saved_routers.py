"""A restart while the server is away."""

import json

from l3agent.agent import saved_routers
from l3agent.errors import ServerUnreachable
from lab.waiting import wait_equal, wait_for
from tests.functional import handmade
from tests.functional.support.cloud import CloudTestCase
from tests.functional.support.kernel import host_state
from tests.functional.support.sites import EXTENSIONS, PATIENT


class SavedRoutersTest(CloudTestCase):
    maxDiff = None

    def setUp(self):
        super().setUp()
        self.host = self.cloud.host(
            DEFAULT={"ha_vrrp_auth_password": "hush"}, agent={"extensions": EXTENSIONS}
        )
        external = self.cloud.network("203.0.113.0/24")
        self.routers = []
        for distributed in (False, True):
            network = self.cloud.network("10.1.1.0/24", "2001:db8:1::/64")
            router = self.cloud.router(external, network, hosts=[self.host], distributed=distributed)
            port = self.neutron.port(network, self.host)
            router.add_floating_ip(port).qos_policy_id = self.neutron.qos_policy(egress=1000)
            self.neutron.forward(router.add_floating_ip(), "tcp", 22, port.ipv4, 22)
            router.overrides["vpn"] = {"psk": "hush"}
            self.routers.append(router)
        self.host.start_agent()
        self.host.restart()
        self.directory = self.host.state_path / saved_routers.DIRECTORY

    def start_without_the_server(self):
        def away(name, arguments):
            raise ServerUnreachable("no server")

        self.neutron.before_call = away
        self.host.start_agent(wait=False)

    def radvds(self):
        return handmade.processes("radvd -C", f"{self.host.state_path}/")

    def test_it_still_repairs_and_respawns(self):
        whole, dead = host_state(self.host), self.radvds()
        handmade.kill(dead)
        for name in self.host.namespaces():
            self.host.namespace(name).run("sh", "-c", "nft flush ruleset; ip -4 address flush scope global")
        self.start_without_the_server()
        wait_equal(whole, lambda: host_state(self.host), "the repair", PATIENT)
        wait_equal(len(dead), lambda: len(self.radvds() - dead), "the daemons", PATIENT)

    def test_the_files_have_a_version_and_no_secret(self):
        files = list(self.directory.iterdir())
        self.assertEqual(3, len(files))
        for file in files:
            self.assertEqual(
                (2, 0o600), (json.loads(file.read_text())["format"], file.stat().st_mode & 0o777)
            )
            self.assertNotIn("hush", file.read_text())

    def test_a_file_of_another_boot_or_format_or_a_broken_one_is_not_used(self):
        legacy, distributed = self.routers
        file = self.directory / f"{legacy.qrouter}.json"
        saved = json.loads(file.read_text())
        for text in (json.dumps(saved | {"boot_id": "other"}), json.dumps(saved | {"format": 3}), "{"):
            file.write_text(text)
            damaged = [self.host.namespace(name) for name in (legacy.qrouter, distributed.snat)]
            for namespace in damaged:
                namespace.ip("route flush proto static")
            self.start_without_the_server()
            wait_for(
                lambda damaged=damaged: damaged[1].show("route show default"), "the other repair", PATIENT
            )
            self.host.settle()
            self.assertEqual([], damaged[0].show("route show default"))
            self.host.restart()
