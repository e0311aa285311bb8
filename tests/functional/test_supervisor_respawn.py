"""What a whole agent does about a daemon that dies."""

from lab.waiting import wait_for
from tests.functional import handmade
from tests.functional.support.cloud import CloudTestCase
from tests.functional.support.ha import FAST


class RespawnTest(CloudTestCase):
    def start(self, action, ha=False):
        checks = {"check_child_processes_action": action}
        options = {"enable_metadata_proxy": True, "cleanup_on_shutdown": True}
        self.host = self.cloud.host(DEFAULT=options, agent=checks, **FAST)
        network = self.cloud.network("10.1.1.0/24", "2001:db8:1::/64")
        self.router = self.cloud.router(None, network, hosts=[self.host], ha=ha)
        self.host.apply()
        self.host.restart()
        return self.host.start_agent()

    def running(self, command):
        return handmade.processes(command, f"{self.host.state_path}/")

    def kill_and_await(self, *commands):
        victims = {command: self.running(command) for command in commands}
        for pids in victims.values():
            self.assertNotEqual(set(), pids)
            handmade.kill(pids)
        wait_for(lambda: all(self.running(c) - pids for c, pids in victims.items()), "new daemons", 30)

    def test_dead_daemons_are_respawned_and_logged(self):
        self.start("respawn", ha=True)
        self.kill_and_await("keepalived -P", "radvd -C", "haproxy -f")
        wait_for(lambda: all(word in self.log.output for word in ("keepalived", "radvd")), "log lines", 20)
        self.assertEqual((0, False), (self.host.service.exit_status, self.host.asked_to_stop.is_set()))

    def test_the_agent_can_end_instead_and_leaves_its_routers(self):
        self.start("exit")
        for command in ("radvd -C", "haproxy -f"):
            self.kill_and_await(command)
            self.assertTrue(self.host.asked_to_stop.wait(20))
            self.assertEqual(1, self.host.service.exit_status)
            self.host.restart()
            self.assertEqual({self.router.qrouter}, self.host.namespaces())
            self.host.start_agent()
            self.assertEqual(0, self.host.service.exit_status)
