"""The agent in a container, with the daemons in the keeper's or in Kolla's side containers."""

import contextlib
import json

from l3agent import files
from l3agent.features.metadata.feature import MetadataSettings
from lab.traffic import Pinger, Poller
from lab.waiting import wait_equal, wait_for
from tests.functional import handmade
from tests.functional.support import wrappers
from tests.functional.support.cloud import FAR
from tests.functional.support.ha import HaTestCase
from tests.functional.support.hosts import METADATA_IPV4
from tests.functional.support.resources import Subnet
from tests.functional.test_metadata import ask
from tests.hosts.support.base import HostsTestCase
from tests.hosts.support.node import VENV
from tests.hosts.support.pods import Kubelet
from tests.tiers import alone

DAEMONS = ("keepalived", "conntrackd", "haproxy", "radvd")
OPTIONS = {
    "enable_metadata_proxy": True,
    "ha_conntrackd_enabled": True,
    "ha_vrrp_advert_int": 1,
    # keepalived gives up its role if this script is lost.
    "ha_vrrp_health_check_interval": 1,
}


@alone
class ContainersTest(HostsTestCase, HaTestCase):
    def setUp(self):
        super().setUp()
        self.net1 = self.node("first", DEFAULT=OPTIONS)
        self.first, self.second = self.net1.host, self.cloud.host("second", DEFAULT=OPTIONS)
        self.members = [self.first, self.second]
        self.external = self.cloud.network("203.0.113.0/24")
        self.network = self.cloud.network("10.1.1.0/24", Subnet("2001:db8:1::/64", ipv6_ra_mode="slaac"))
        self.router = self.cloud.router(self.external, self.network, hosts=[self.first, self.second], ha=True)
        self.outside, self.vm = self.cloud.outside(self.external), self.cloud.vm(self.network)
        self.cloud.wire()
        self.net1.allow("sudo")

    def start_metadata_agent(self, path):
        self.net1.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.addCleanup(self.first.call(handmade.Backend, path).stop)

    def metadata(self):
        return ask(self.vm, METADATA_IPV4)

    def wait_until_it_serves(self):
        self.wait_until_active(self.first)
        self.assert_routes(self)
        wait_equal((200, self.vm.ipv4, self.router.id), self.metadata, "metadata")

    def assert_doctor_tries_the_daemons(self, done, *others):
        levels = {finding["check"]: finding["level"] for finding in json.loads(done.stdout)["findings"]}
        self.assertEqual(0, done.returncode, done.stdout)
        self.assertEqual({"ok"}, {levels[check] for check in (*DAEMONS, *others)}, done.stdout)

    def assert_a_change_reaches_the_daemons(self):
        number = len(self.router.interfaces) + 1
        network = self.cloud.network(
            f"10.1.{number}.0/24", Subnet(f"2001:db8:{number}::/64", ipv6_ra_mode="slaac")
        )
        self.router.add_interface(network)
        self.notify(self.router)
        self.second.apply()
        guest = self.cloud.vm(network, static=False)
        wait_for(lambda: guest.show(f"-6 route show 2001:db8:{number}::/64"), "an advertised prefix")
        wait_equal((200, guest.ipv4, self.router.id), lambda: ask(guest, METADATA_IPV4), "metadata")

    @contextlib.contextmanager
    def undisturbed(self):
        """The standby would take over, and tell of it, if the first missed three adverts."""
        self.second.apply()
        self.second.news()
        with Pinger(self.vm, FAR[4], 0.02) as pinger, Poller(self.metadata) as poller:
            yield
            self.wait_for_adverts(4)
        self.assertEqual([], pinger.gaps())
        self.assertEqual({(200, self.vm.ipv4, self.router.id)}, set(poller.results))
        self.assertEqual({}, self.second.news().ha_roles)

    def start_agent(self, kubelet):
        agent = kubelet.start("l3agent")
        agent.process.wait_for(lambda: agent.passes("readinessProbe"), "the agent to be ready")
        self.assertTrue(agent.passes("livenessProbe"))
        return agent

    def test_the_agents_pod_can_be_killed_with_its_state_path(self):
        self.start_metadata_agent("/var/lib/neutron/openstack-helm/metadata_proxy")
        config = self.first.config_file.read_text().replace(str(self.first.state_path), "/var/lib/neutron")
        kubelet = Kubelet(self, self.net1, {"neutron-etc": {"neutron.conf": config}})
        # Nothing orders the two pods.
        agent, keeper = kubelet.start("l3agent"), kubelet.start("l3agent-keeper")
        agent.process.wait_for(lambda: agent.passes("readinessProbe"), "the agent to be ready")
        self.wait_until_it_serves()
        self.assert_doctor_tries_the_daemons(agent.exec(VENV / "bin/l3agent", "doctor", "--json"), "keeper")

        def daemons():
            """Without keepalived's scripts, which come and go."""
            pid_files = self.net1.path("/var/lib/l3agent").rglob("*.pid*")
            # One can go between the listing and the read.
            return {int(pid) for file in pid_files for pid in (files.read(str(file)) or "").split()}

        before = daemons()
        self.assertEqual(5, len(before & keeper.processes()))
        with self.undisturbed():
            agent.kill()
            self.wait_for_adverts(4)
            agent = self.start_agent(kubelet)
            agent.stop()
            agent = self.start_agent(kubelet)
            self.assert_a_change_reaches_the_daemons()
        self.assertEqual(before, daemons())

        # The keeper's own end is an ordinary failover, which leaves no address behind.
        keeper.stop()
        self.wait_until_active(self.second)
        self.assertEqual(set(), self.virtual_addresses(self.first))
        keeper = kubelet.start("l3agent-keeper")
        wait_for(lambda: len(daemons() & keeper.processes()) == 5, "the daemons to be back")

    def test_under_kollas_wrappers_as_the_user_neutron(self):
        engine = self.cloud.directory / "engine"
        wrappers.install("/usr/local/bin", engine, self.net1.path)
        self.start_metadata_agent(self.first.settings.of(MetadataSettings).socket)
        agent = self.net1.start(user="neutron", through="rootwrap")
        self.wait_until_it_serves()
        with self.undisturbed():
            doctor = self.net1.l3agent("doctor", "--json", *self.net1.flags, user="neutron")
            self.assert_doctor_tries_the_daemons(doctor)
            agent.kill()
            self.net1.start(user="neutron", through="rootwrap")
            self.assert_a_change_reaches_the_daemons()
        expected = ["haproxy", "keepalived", "radvd"]
        wait_equal(expected, lambda: wrappers.containers(engine), "one container for each daemon")
