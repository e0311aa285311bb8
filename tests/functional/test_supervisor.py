"""Starting, adopting, respawning and stopping the real daemons."""

import os
import shutil
import signal
import subprocess
import threading

import fixtures
from msgspec.structs import replace

from l3agent import files
from l3agent.dataplane.linux import netns
from l3agent.errors import DataplaneError, L3AgentError
from l3agent.features.ha.feature import VrrpSettings
from l3agent.model.values import IP, Cidr
from l3agent.state.network import Address, Hop, Route
from lab.waiting import wait_equal, wait_for
from tests.functional import handmade
from tests.functional.handmade import ADVERTS, QR, VRRP, eventually

COUNTS = {"keepalived": 2, "conntrackd": 1, "radvd": 2, "haproxy": 1}
MORE = replace(VRRP, addresses=(Address(QR, Cidr("10.0.8.1/24")), *VRRP.addresses))


class SupervisorTest(handmade.SupervisorTestCase):
    def setUp(self):
        super().setUp()
        self.restart(ha_conntrackd_enabled=True)
        self.one = self.router()
        self.everything = self.one.wanted(vrrp=VRRP, adverts=ADVERTS, metadata_proxy=True)
        self.ha = f"{self.settings.of(VrrpSettings).confs_path}/{self.one.id}"

    def each_once(self):
        """One listing is both counted and returned, because keepalived forks for each of its scripts."""
        counts, found = COUNTS | {"haproxy": self.haproxy_processes}, {}

        def is_each_once():
            found.update({name: self.running(name) for name in COUNTS})
            return {name: len(pids) for name, pids in found.items()} == counts

        eventually(is_each_once, "each daemon once")
        return found

    def start_everything(self):
        self.apply(self.everything)
        eventually(lambda: files.read(f"{self.ha}/state") == "primary", "promotion")
        return self.each_once()

    def pid_files(self):
        return [
            f"{self.ha}.pid.keepalived",
            f"{self.ha}.pid.keepalived-vrrp",
            f"{self.ha}/conntrackd.pid",
            f"{self.settings.external_pids}/{self.one.id}.pid.radvd",
        ]

    def failures(self, wanted):
        found = []
        with netns.entered(wanted.name):
            for change in self.daemons.plan(wanted):
                try:
                    change.run()
                except DataplaneError as error:
                    found.append(str(error))
        self.daemons.flush()
        return found

    def test_a_dry_run_writes_and_starts_nothing(self):
        netns.remove(self.one.name)
        planned = {change.what for change in self.daemons.plan(self.everything)}
        self.assertLessEqual({"keepalived", "conntrackd", "radvd", "metadata proxy"}, planned)
        self.assertEqual((set(), set()), (self.files(), handmade.processes(f"{self.path}/")))

    def test_daemons_are_adopted_after_a_restart_and_leave_nothing_when_removed(self):
        before = self.start_everything()
        self.restart()
        self.assertEqual([], self.plan(self.everything))
        self.assertEqual(before, self.each_once())
        self.assertEqual({self.one.name}, self.daemons.leftovers())
        self.remove(self.one.name)
        eventually(lambda: not handmade.processes(f"{self.path}/"), "the daemons to end")
        self.assertEqual((set(), set()), (self.files(), self.daemons.leftovers()))
        self.assertEqual([], self.daemons.plan_removal(self.one.name))

    def test_daemons_inherit_nothing_and_their_files_belong_to_the_state_directory_owner(self):
        os.chown(self.path, 65534, 65534)
        self.restart(radvd_user="nobody")
        self.useFixture(fixtures.EnvironmentVariable("NOTIFY_SOCKET", f"{self.path}/notify"))
        with open(f"{self.path}/private", "w") as private:
            os.set_inheritable(private.fileno(), True)
            pids = set().union(*self.start_everything().values())
        ours = {private.name, os.readlink("/proc/self/fd/1"), os.readlink("/proc/self/fd/2")} - {"/dev/null"}
        for pid in pids:
            self.assertNotEqual(os.getsid(0), os.getsid(pid))
            self.assertNotIn("NOTIFY_SOCKET", files.read(f"/proc/{pid}/environ"))
            opened = {os.path.realpath(f"/proc/{pid}/fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd")}
            self.assertEqual(set(), ours & {path.removeprefix(f"/proc/{pid}/fd/") for path in opened})
        for path in (self.ha, f"{self.ha}/state", f"{self.ha}/keepalived.conf", self.settings.external_pids):
            self.assertEqual(65534, os.stat(path).st_uid, path)

    def test_stale_pid_files_stop_no_daemon_and_get_no_stranger_signalled(self):
        self.start_everything()
        # Its command line names the router and a config, as an operator's editor might.
        stranger = self.enterContext(
            subprocess.Popen(["tail", "-f", f"{self.ha}/keepalived.conf"], stdout=subprocess.DEVNULL)
        )
        self.addCleanup(stranger.kill)
        for content in ("", "12 34\n", f"{stranger.pid}\n", "-1\n"):
            handmade.kill(set().union(*self.each_once().values()))
            eventually(lambda: not any(map(self.running, COUNTS)), "the daemons to die")
            for path in [*self.pid_files(), f"{self.path}/l3agent/metadata/0.pid"]:
                files.write(path, content)
            self.restart()
            self.apply(self.everything)
        self.each_once()
        for path in self.pid_files():
            files.write(path, f"{stranger.pid}\n")
        self.remove(self.one.name)
        eventually(lambda: not any(map(self.running, COUNTS)), "the daemons to end")
        self.assertIsNone(stranger.poll())

    def test_lost_pid_files_start_no_second_daemon_and_keep_the_primary(self):
        before = self.start_everything()
        for path in self.pid_files():
            os.unlink(path)
        self.apply(self.everything)
        self.assertEqual(before["keepalived"], self.each_once()["keepalived"])
        self.assertEqual([], self.plan(self.everything))

    def test_keepalived_comes_back_when_only_its_parent_is_killed(self):
        before = self.start_everything()
        os.kill(int(files.read(f"{self.ha}.pid.keepalived")), signal.SIGKILL)
        eventually(lambda: self.plan(self.everything), "the death to be noticed")
        self.apply(self.everything)
        self.assertEqual(set(), before["keepalived"] & self.each_once()["keepalived"])
        eventually(lambda: self.one.has("10.0.9.1"), "promotion")

    def test_daemons_follow_a_namespace_that_was_made_anew(self):
        before = self.start_everything()
        self.one.delete_by_hand()
        self.one.build()
        self.apply(self.everything)
        for name, pids in self.each_once().items():
            self.assertEqual(set(), pids & before[name], name)
        eventually(lambda: self.one.has("10.0.9.1"), "promotion")

    def test_a_routers_two_namespaces_keep_their_own_daemons(self):
        snat = self.router("snat", self.one.id)
        local, central = self.one.wanted(adverts=ADVERTS, metadata_proxy=True), snat.wanted(vrrp=VRRP)
        self.apply(central, local)
        before = self.each_once()
        self.assertEqual([], self.plan(local) + self.plan(central))
        self.remove(self.one.name)
        self.assertEqual({snat.name}, self.daemons.leftovers())
        eventually(lambda: before["keepalived"] == self.running("keepalived"), "the same keepalived alone")
        self.apply(local)
        before = self.each_once()
        snat.delete_by_hand()
        self.assertEqual({snat.name, self.one.name}, self.daemons.leftovers())
        self.remove(snat.name)
        self.assertEqual(
            before | {"keepalived": set(), "conntrackd": set()}, {n: self.running(n) for n in COUNTS}
        )

    def test_a_missing_program_fails_only_what_needs_it(self):
        os.mkdir(f"{self.path}-bin")
        self.addCleanup(shutil.rmtree, f"{self.path}-bin")
        for program in ("keepalived", "conntrackd", "haproxy", "ip", "grep"):
            os.symlink(shutil.which(program), f"{self.path}-bin/{program}")
        with fixtures.EnvironmentVariable("PATH", f"{self.path}-bin"):
            [failure] = self.failures(self.everything)
        self.assertIn("radvd is not installed", failure)
        eventually(lambda: self.one.has("10.0.9.1"), "promotion")
        self.assertEqual(self.one.id, self.one.served_as())

    def test_refused_configs_replace_nothing(self):
        before = self.start_everything()
        configs = {path: files.read(path) for path in self.files() if path.endswith(".conf")}
        self.restart(
            ha_vrrp_fast_advert_int=None,
            ha_vrrp_advert_int=9999,
            ha_conntrackd_ipv4_mcast_addr="no address",
            min_rtr_adv_interval=500,
        )
        refusals = [
            failure.partition(" refused its new config: ")[0] for failure in self.failures(self.everything)
        ]
        self.assertEqual(["conntrackd", "keepalived"], refusals[:2])
        self.assertIn("min_rtr_adv_interval", refusals[2])
        self.assertEqual(configs, {path: files.read(path) for path in configs})
        self.assertEqual(before, self.each_once())

    def test_keepalived_installs_every_kind_of_route(self):
        def hops(pattern, count):
            return tuple(Hop(QR, IP(pattern % (number + 16))) for number in range(count))

        long_ipv6 = "2001:db8::1111:2222:3333:%x"
        routes = (
            Route(Cidr("0.0.0.0/0"), (Hop(QR, IP("203.0.113.1")),)),
            Route(Cidr("203.0.113.1/32"), (Hop(QR),)),
            Route(Cidr("::/0"), (Hop(QR, IP("fe80::1")),)),
            Route(Cidr("2001:db8:1::/64"), (Hop(QR),)),
            Route(Cidr("192.0.2.0/24"), hops("10.0.0.%d", 5)),
            Route(Cidr("198.51.100.0/24"), hops("10.0.0.%d", 60)),
            Route(Cidr("2001:db8:2::/48"), hops(long_ipv6, 2)),
            Route(Cidr("2001:db8:3::/48"), hops(long_ipv6, 30)),
        )
        many = tuple(Address(QR, Cidr(f"10.1.{n // 250}.{n % 250 + 1}")) for n in range(300))
        self.apply(self.one.wanted(vrrp=replace(VRRP, routes=routes, addresses=VRRP.addresses + many)))

        def installed():
            return handmade.ip(self.one.name, "route show table all protocol static").splitlines()

        eventually(lambda: len(installed()) == len(routes), "the routes")
        self.assertEqual([0, 0, 0, 0, 2, 5, 30, 60], sorted(line.count("nexthop") for line in installed()))
        self.assertTrue(self.one.has("10.1.1.50"))
        self.daemons.ha.set_drained(self.one.name, True)
        self.assertNotIn("10.1.", handmade.ip(self.one.name, "address show"))

    def test_a_socket_path_that_is_too_long_names_the_option(self):
        self.restart(ha_confs_path=f"{self.path}/{'x' * 60}")
        [failure] = self.failures(self.one.wanted(vrrp=VRRP))
        self.assertIn("shorten ha_confs_path", failure)
        eventually(lambda: self.one.has("10.0.9.1"), "promotion")

    def test_a_reload_that_a_crash_interrupted_is_made_up_for(self):
        self.start_everything()
        # As if the agent died after it wrote the config, and before the throttled signal.
        config = f"{self.ha}/keepalived.conf"
        line = f"        10.0.9.1/24 dev {QR} no_track\n"
        files.write(config, files.read(config).replace(line, line.replace("9.1", "8.1") + line))
        self.restart()
        self.apply(self.one.wanted(vrrp=MORE))
        eventually(lambda: self.one.has("10.0.8.1"), "the reload")

    def test_keepalived_waits_for_its_port_and_then_outlasts_it(self):
        self.apply(self.one.wanted(vrrp=replace(VRRP, may_start=False)))
        self.assertEqual(set(), self.running("keepalived") | self.running("conntrackd"))
        before = self.start_everything()
        self.apply(replace(self.everything, vrrp=replace(MORE, may_start=False)))
        eventually(lambda: self.one.has("10.0.8.1"), "the reload")
        self.assertEqual(before, self.each_once())

    def test_signals_go_through_kill_scripts(self):
        for service in ("keepalived", "radvd", "haproxy", "default-service"):
            script = f"#!/bin/sh\necho {service} $1 >>{self.path}/signals\nkill -$1 $2\n"
            files.write(f"{self.path}/kill/{service}-kill", script, 0o755)
        self.restart(kill_scripts_path=f"{self.path}/kill")
        self.start_everything()
        self.apply(replace(self.everything, vrrp=MORE))
        self.remove(self.one.name)
        self.assertLessEqual(
            {"keepalived HUP", "keepalived 15", "radvd 9", "default-service 9", f"haproxy {signal.SIGUSR1}"},
            set(files.read(f"{self.path}/signals").splitlines()),
        )


class ClosingTest(handmade.SupervisorTestCase):
    def test_a_poll_for_events_ends_with_the_dataplane(self):
        dataplane, errors = self.daemons.dataplane, []

        def listen():
            try:
                while True:
                    dataplane.events(dataplane.engine.process, 600)
            except L3AgentError as error:
                errors.append(str(error))

        threading.Thread(target=listen, daemon=True).start()
        wait_for(lambda: dataplane.engine._poll, "the poll")
        dataplane.close()
        wait_equal(["the agent is stopping"], lambda: errors, "the poll's end", 10)
