"""`l3agent run` and the other commands on the libraries of each Neutron release."""

import json
import os
import re
import signal
from pathlib import Path

from lab.waiting import wait_for
from tests.hosts.support.base import HostsTestCase
from tests.hosts.support.node import PROJECT, VENV

NEUTRON_26, NEUTRON_28 = PROJECT / ".tox/neutron-26", PROJECT / ".tox/neutron-28"
LINK = "/usr/local/bin/neutron-l3-agent"

# A third-party extension whose thread an ordinary exit would wait for.
LINGERING = """
import threading
from neutron_lib.agent import l3_extension
from l3agent import service

class Lingering(l3_extension.L3AgentExtension):
    def initialize(self, connection, driver_type):
        threading.Thread(target=threading.Event().wait, daemon=False).start()
        service.Service.start = lambda *_: 1 / 0
    def add_router(self, context, data): pass
    update_router = delete_router = ha_state_change = update_network = add_router
"""


def blocked_signals(pid):
    mask = int(re.search(r"SigBlk:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())[1], 16)
    return {number for number in range(1, 65) if mask & 1 << number - 1}


class ReleasesTestCase(HostsTestCase):
    def assert_one_line(self, words, done):
        self.assertEqual(2, done.returncode, done.stdout + done.stderr)
        self.assertEqual(1, len(done.stderr.splitlines()), done.stderr)
        self.assertIn(words, done.stderr)


class LibrariesTest(ReleasesTestCase):
    def start(self, node, venv):
        """As `neutron`, under the stock agent's name, and with the signals sent while it still imports."""
        node.allow(venv=venv)
        node.path(LINK).symlink_to(venv / "bin/l3agent")
        self.cloud.wire()
        agent = node.spawn(LINK, *node.flags, user="neutron")
        # These alone: a look-up of the user blocks many for a moment.
        agent.wait_for(lambda: blocked_signals(agent.pid) == {signal.SIGHUP, signal.SIGUSR2}, "the start-up")
        os.kill(agent.pid, signal.SIGUSR2)
        os.kill(agent.pid, signal.SIGHUP)
        node.wait_until_ready(agent)
        return agent

    def check_signals(self, node, agent):
        self.assertEqual(1, agent.output().count("Guru Meditation"))
        os.kill(agent.pid, signal.SIGUSR2)
        agent.wait_for(lambda: "in _run" in agent.output(), "a report with the agent's threads")
        agent.wait_for(lambda: "transport_url = ***" in agent.output(), "a report with the config")

        config = Path(node.host.config_file)
        good = config.read_text()
        config.write_text(f"{good}\n[half\n")
        os.kill(agent.pid, signal.SIGHUP)
        agent.wait_for(lambda: "The config was not read again" in agent.output(), "the complaint")
        self.assertNotIn(" DEBUG l3agent", agent.output())
        config.write_text(f"{good}\n[DEFAULT]\ndebug = true\n")
        os.kill(agent.pid, signal.SIGHUP)
        agent.wait_for(lambda: "Option DEFAULT.debug changed" in agent.output(), "the new log level")
        config.write_text(good)

    def check_agent(self, venv, backend, **config):
        node = self.node(**config)
        site = self.site(node)
        agent = self.start(node, venv)
        self.assertIn(f"on {backend}", agent.output())
        self.assert_routes(site)
        # Kolla's health check. The kernel keeps 15 characters of a name.
        connections = node.run("ss", "-Htnp", "dport = :5672").stdout
        self.assertIn(f'("neutron-l3-agen",pid={agent.pid},', connections)
        self.assertIn(LINK, Path(f"/proc/{agent.pid}/cmdline").read_text())

        self.check_signals(node, agent)
        floating_ip = site.router.add_floating_ip(site.vm.port)
        self.notify(site.router)
        self.assert_routes(site, floating_ip.address)
        self.assertEqual(0, agent.stop())
        self.assertIn("Stopping", agent.output())
        self.assertNotIn("Traceback (most", agent.output())
        return node, site

    def check_commands(self, venv, node, site):
        def l3agent(name, *arguments):
            done = node.l3agent(name, *node.flags, *arguments, venv=venv, user="neutron")
            self.assertEqual(0, done.returncode, done.stdout + done.stderr)
            return done.stdout

        self.assertTrue(json.loads(l3agent("doctor", "--json"))["healthy"])
        floating_ip = site.router.floating_ips.pop()
        l3agent("snapshot", "/var/lib/neutron/saved")
        self.assertIn(floating_ip.address, l3agent("apply", "/var/lib/neutron/saved"))
        self.assert_routes(site)
        self.assertIn("nothing of l3agent is left", l3agent("handback", "--timeout", "0", "--force"))

    def test_neutron_26(self):
        self.check_commands(NEUTRON_26, *self.check_agent(NEUTRON_26, "eventlet"))

    def test_neutron_28(self):
        self.check_commands(NEUTRON_28, *self.check_agent(NEUTRON_28, "threading"))

    def test_the_newest(self):
        self.check_agent(VENV, "threading")

    def test_the_newest_on_eventlet(self):
        self.check_agent(VENV, "eventlet", l3agent={"backend": "eventlet"})


class FailedStartTest(ReleasesTestCase):
    def test_a_backend_that_oslo_service_lacks(self):
        node = self.node(l3agent={"backend": "threading"})
        done = node.l3agent("run", *node.flags, venv=NEUTRON_26)
        self.assert_one_line("[l3agent] backend: threading needs oslo.service 4.2.1, and 4.1.1", done)

    def test_a_library_of_neutron_25(self):
        node = self.node()
        node.write(
            "/opt/old/oslo.messaging-14.9.0.dist-info/METADATA", "Name: oslo.messaging\nVersion: 14.9.0"
        )
        done = node.l3agent("run", *node.flags, environment={"PYTHONPATH": "/opt/old"})
        self.assert_one_line("oslo.messaging 14.9.0", done)

    def test_any_failure_ends_the_process(self):
        node = self.node(agent={"extensions": "lingering"})
        node.write("/opt/acme/acme.py", LINGERING)
        node.write("/opt/acme/acme-1.dist-info/METADATA", "Name: acme\nVersion: 1\n")
        entry = "[neutron.agent.l3.extensions]\nlingering = acme:Lingering\n"
        node.write("/opt/acme/acme-1.dist-info/entry_points.txt", entry)
        for venv in (NEUTRON_26, NEUTRON_28):
            done = node.l3agent("run", *node.flags, venv=venv, environment={"PYTHONPATH": "/opt/acme"})
            self.assertEqual(2, done.returncode, done.stderr)
            self.assertIn("ZeroDivisionError", done.stderr)


class OlderStockAgentTest(ReleasesTestCase):
    """What only the stock agents of Neutron 25 and older can serve."""

    router, subnet = "6ef06535-abca-405b-b5a4-4804c3e2c483", "0f78d1ec-92d1-4f42-a61b-646289c1657d"

    def stand_in(self, node, name, *arguments):
        node.write(f"/opt/{name}", "import signal; print('up', flush=True); signal.pause()")
        process = node.spawn(VENV / "bin/python", f"/opt/{name}", *arguments)
        process.wait_for(lambda: "up" in process.output(), name)
        return process

    def test_a_host_with_prefix_delegation(self):
        node = self.node()
        self.site(node)
        directory = f"{node.host.conf.state_path}/pd/{self.router}:{self.subnet}:qr-234c3be9-76"
        node.write(f"{directory}/client.conf", "")
        self.assert_one_line(f"router {self.router} uses it", node.l3agent("run", *node.flags))

        node.run("rm", "-r", directory)
        client = self.stand_in(node, "dibbler-client", "start", "-w", directory)
        self.assert_one_line(f"dibbler-client, process {client.pid}", node.l3agent("run", *node.flags))
        self.assertEqual(set(), node.host.namespaces())

    def test_a_host_with_the_linux_bridge_agent(self):
        node = self.node()
        self.site(node)
        l2_agent = self.stand_in(node, "neutron-linuxbridge-agent", "--config-file", "neutron.conf")
        self.assert_one_line(f"runs on this host as process {l2_agent.pid}", node.l3agent("run", *node.flags))
        self.assertEqual(set(), node.host.namespaces())

    def test_what_only_the_replies_show(self):
        node = self.node()
        site = self.site(node)
        interface = site.router.interfaces[0].describe()
        delegated = {"id": self.subnet, "cidr": "::/64", "subnetpool_id": "prefix_delegation"}
        interface["subnets"].append(delegated)
        interface["fixed_ips"].append({"ip_address": "::1", "subnet_id": self.subnet, "prefixlen": 64})
        # Another member of an HA router may well be on a host with that L2 agent.
        interface |= {"binding:vif_type": "bridge", "binding:host_id": "net2"}
        site.router.overrides["_interfaces"] = [interface]
        agent = node.start()
        self.assert_routes(site)
        named = f"router {site.router.id} will neither get nor renew a prefix for subnet {self.subnet}"
        self.assertEqual(1, agent.output().count(named))

        interface["binding:host_id"] = node.name
        self.notify(site.router)
        wait_for(lambda: agent.popen.poll() == 2, "the agent to end")
        self.assertIn("the Linux bridge L2 agent is not supported", agent.output().splitlines()[-1])
        self.assertEqual(1, agent.output().count(named))
