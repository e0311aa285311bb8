"""The agent as each deployer starts it: its command line, files, log and probes, as the user `neutron`."""

import json
import re
import shlex
import socket
import struct
import textwrap
import threading
from pathlib import Path

import oslo_messaging

from l3agent.config import journal
from l3agent.dataplane.ports.driver import bridge_name
from lab import services
from lab.waiting import wait_for
from tests.functional.support.ha import tap
from tests.functional.support.hosts import METADATA_IPV4, METADATA_IPV6
from tests.functional.support.switch import Switch
from tests.hosts.support import broker, operator, system
from tests.hosts.support.base import HostsTestCase
from tests.hosts.support.node import ROOT_HELPERS, VENV

NEUTRON_CONF, L3_AGENT_INI = "/etc/neutron/neutron.conf", "/etc/neutron/l3_agent.ini"
TWO_FILES = f"--config-file {NEUTRON_CONF} --config-file {L3_AGENT_INI}"
ROOTWRAP = ROOT_HELPERS["rootwrap"]
STARTED = "starts on host net1 in mode dvr_snat"
# What no deployer writes: this host's switch, and documentation addresses for metadata.
OF_THE_TEST = f"""
    [DEFAULT]
    host = net1
    agent_mode = dvr_snat
    interface_driver = linuxbridge
    [l3agent]
    metadata_ipv4_address = {METADATA_IPV4}
    metadata_ipv6_address = {METADATA_IPV6}
"""
QUORUM = {
    "rabbit_quorum_queue": True,
    "rabbit_transient_quorum_queue": True,
    "rabbit_stream_fanout": True,
    "rabbit_qos_prefetch_count": 1,
}


class DeployerTestCase(HostsTestCase):
    state_path = "/var/lib/neutron"
    # The mode and the owner of each config file.
    ownership = (0o644, "root")

    def setUp(self):
        super().setUp()
        self.net = self.node(DEFAULT={"state_path": self.state_path, "enable_metadata_proxy": True})
        self.net.install_rootwrap()
        self.directory(self.state_path)

    def directory(self, path, mode="750"):
        self.net.host.run("install", "-d", "-o", system.UID, "-g", system.GID, "-m", mode, path)

    def write(self, path, *parts):
        self.net.write(path, "".join(map(textwrap.dedent, parts)), *self.ownership)

    def succeed(self, *arguments, **keywords):
        done = self.net.l3agent(*arguments, **keywords)
        self.assertEqual(0, done.returncode, done.stdout + done.stderr)
        return done

    def allow(self, *flags, through="rootwrap"):
        path = {"rootwrap": "/etc/neutron/rootwrap.d/l3agent.filters", "sudoers": "/etc/sudoers.d/l3agent"}
        self.net.write(path[through], self.succeed("host-files", through, *flags).stdout, 0o440)

    def start(self, *command, **keywords):
        self.cloud.wire()
        agent = self.net.spawn(*command, user="neutron", **keywords)
        self.net.wait_until_ready(agent)
        return agent

    def start_by_link(self, line, **keywords):
        self.allow(*shlex.split(line))
        operator.link(self.net)
        return self.start("neutron-l3-agent", *shlex.split(line), **keywords)

    def start_by_drop_in(self, text):
        """As systemd reads it."""
        self.assertIn("\nKillMode=process\n", text)
        self.assertIn("\nUser=neutron\n", text)
        emptied, command = re.findall(r"(?m)^ExecStart=(.*)", text)
        self.assertEqual("", emptied)
        return self.start(*shlex.split(command))

    def assert_healthy(self, *flags, **keywords):
        found = operator.doctor(self.net, *flags, **keywords)
        self.assertEqual({}, found["error"])
        return found

    def logged(self, path):
        self.assertEqual(system.UID, self.net.path(path).stat().st_uid)
        return self.net.path(path).read_text()


class KollaTest(DeployerTestCase):
    rabbit = tuple(QUORUM.items())
    state_path = "/var/lib/neutron/kolla"
    ownership = (0o600, "neutron")

    def test_it_runs_and_is_healthy(self):
        self.directory("/etc/neutron", "755")
        self.directory("/var/log/kolla/neutron")
        self.write(
            NEUTRON_CONF,
            f"""
            [DEFAULT]
            log_dir = /var/log/kolla/neutron
            use_stderr = False
            state_path = {self.state_path}
            metadata_proxy_socket = {self.state_path}/metadata_proxy
            transport_url = {self.server.url}
            [oslo_concurrency]
            lock_path = /var/lib/neutron/tmp
            [agent]
            root_helper = {ROOTWRAP}
            [privsep]
            helper_command={ROOTWRAP} privsep-helper
            [oslo_messaging_rabbit]
            use_queue_manager = true
            heartbeat_in_pthread = false
            """,
            *(f"{name} = {value}\n" for name, value in QUORUM.items()),
        )
        self.write("/etc/neutron/neutron_vpnaas.conf", "")
        self.write(L3_AGENT_INI, OF_THE_TEST, '[agent]\nextensions = "fip_qos,port_forwarding"\n')
        line = TWO_FILES.replace(" --", " --config-file /etc/neutron/neutron_vpnaas.conf --")
        self.allow(*line.split())
        operator.link(self.net)
        self.net.write(
            "/usr/local/bin/neutron-l3-agent-wrapper.sh", f"#!/bin/bash\nneutron-l3-agent {line}\n:", 0o755
        )
        site = self.site(self.net)
        self.addCleanup(self.stop_the_wrappers_child, wrapper := self.start("neutron-l3-agent-wrapper.sh"))
        self.assert_routes(site)

        found = self.assert_healthy()
        self.assertEqual("fip_qos\nport_forwarding\n", found["ok"]["extension"])
        self.assertNotIn("other agent", found["warning"])
        self.assertIn("user can change /etc/neutron,", found["warning"]["privileges"])
        # The agent's queues have outlived the visit, and a stream brings what is sent to all.
        floating_ip = site.router.add_floating_ip(site.vm.port)
        everybody = self.server.client.prepare(fanout=True, version="1.1")
        everybody.cast({}, "routers_updated", routers=[site.router.id])
        self.assert_routes(site, floating_ip.address)

        named = self.net.run("pgrep", "-f", "neutron-l3-agent", user="neutron").stdout.split()
        connected = re.findall(r":5672 .*,pid=(\d+),", self.net.run("ss", "-ntp", user="neutron").stdout)
        self.assertTrue(set(named) & set(connected), (named, connected))
        self.assertIn(STARTED, self.logged("/var/log/kolla/neutron/neutron-l3-agent.log"))
        self.assertEqual(1, len(list(self.net.path("/var/log/kolla/neutron").iterdir())))
        self.assertEqual("", wrapper.output())

    def stop_the_wrappers_child(self, wrapper):
        for pid in self.net.run("pgrep", "--parent", wrapper.pid).stdout.split():
            self.net.run("kill", "-KILL", pid)
        wrapper.wait()


class HelmTest(DeployerTestCase):
    line = (
        f"--config-file {NEUTRON_CONF} --config-file /opt/pod-shared/neutron-agent.ini "
        f"--config-file {L3_AGENT_INI} --config-dir /etc/neutron/neutron.conf.d"
    )

    def setUp(self):
        super().setUp()
        self.write(
            NEUTRON_CONF,
            f"""
            [DEFAULT]
            log_config_append = /etc/neutron/logging.conf
            transport_url = {self.server.url}
            [agent]
            root_helper = {ROOTWRAP}
            """,
        )
        self.write("/opt/pod-shared/neutron-agent.ini", OF_THE_TEST)
        self.write(L3_AGENT_INI, "")
        self.directory("/etc/neutron/neutron.conf.d")
        self.write(
            "/etc/neutron/logging.conf",
            """
            [loggers]
            keys = root,neutron
            [handlers]
            keys = stdout,null
            [formatters]
            keys = context
            [logger_root]
            level = WARNING
            handlers = null
            [logger_neutron]
            level = INFO
            handlers = stdout
            qualname = neutron
            [handler_null]
            class = logging.NullHandler
            args = ()
            [handler_stdout]
            class = StreamHandler
            args = (sys.stdout,)
            formatter = context
            [formatter_context]
            class = oslo_log.formatters.ContextFormatter
            datefmt = %Y-%m-%d %H:%M:%S
            """,
        )

    def test_it_logs_and_answers_the_probe(self):
        site = self.site(self.net)
        agent = self.start_by_link(self.line)
        self.assert_routes(site)
        self.assertEqual(1, agent.output().count(STARTED))

        probe = self.server.client.prepare(server="net1", timeout=60)
        refusal = self.assertRaises(
            oslo_messaging.RemoteError, probe.call, {}, "pod_health_probe_method_ignore_errors"
        )
        self.assertIn("Endpoint does not support RPC", str(refusal))
        self.assertIn("neutron-l3-agen", Path(f"/proc/{agent.pid}/cmdline").read_text())
        self.assertRegex(self.net.run("ss", "-ntp").stdout, rf"ESTAB .*:5672 .*pid={agent.pid},")
        self.assertNotIn("Traceback", agent.output())

        # Only the dataplane knows of this.
        self.net.host.namespace(site.router.qrouter).sysctl({"net/ipv6/conf/all/disable_ipv6": 1})
        site.router.add_interface(self.cloud.network("2001:db8:1::/64"))
        self.notify(site.router)
        agent.wait_for(lambda: re.search(r"WARNING l3agent\.dataplane\..*IPv6", agent.output()), "its line")

        # The next pod has an empty state_path.
        self.assertEqual(0, agent.stop())
        self.net.run("find", self.state_path, "-mindepth", "1", "-delete")
        floating_ip = site.router.add_floating_ip(site.vm.port)
        self.start("neutron-l3-agent", *self.line.split())
        self.assert_routes(site, floating_ip.address)

    def test_atmosphere(self):
        ipsec = "[vpnagent]\nvpn_device_driver = strongswan_ipsec.StrongSwanDriver\n"
        area = f"[strongswan]\ndefault_config_area = {services.userspace_esp(self.cloud.directory)}\n"
        self.write(L3_AGENT_INI, "[AGENT]\nextensions = vpnaas\n", ipsec, area)
        self.allow(*self.line.split())
        operator.link(self.net)
        site = self.site(self.net)
        peer = self.cloud.router(
            site.router.gateway.network, self.cloud.network("10.9.0.0/24"), hosts=[self.net.host]
        )
        ends = self.neutron.tunnel(
            site.router, peer, [site.router.interfaces[0].network.subnets[0].cidr], ["10.9.0.0/24"]
        )
        self.start("neutron-l3-agent", *self.line.split())
        self.assert_routes(site)
        wait_for(lambda: [end["status"] for end in ends] == ["ACTIVE"] * 2, "the tunnel", 60)


class Journal:
    """Stands in for journald's socket, in the node's mount namespace."""

    def __init__(self, test, node):
        self.entries = []
        Path("/run/systemd").mkdir(exist_ok=True)
        node.host.call(system.mount, "journal", "/run/systemd", "tmpfs")
        path = node.path(journal.SOCKET)
        path.parent.mkdir()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(path))
        path.chmod(0o666)
        threading.Thread(target=self._receive, daemon=True).start()
        test.addCleanup(self._socket.shutdown, socket.SHUT_RD)

    def _receive(self):
        with self._socket:
            while any(received := socket.recv_fds(self._socket, 2**20, 1)[:2]):
                data, files = received
                if files:
                    with open(files[0], "rb") as file:
                        file.seek(0)
                        data = file.read()
                self.entries.append(dict(self._fields(data)))

    def _fields(self, data):
        while data:
            line, _, data = data.partition(b"\n")
            name, equals, value = line.partition(b"=")
            if not equals:
                (length,) = struct.unpack_from("<Q", data)
                value, data = data[8 : 8 + length], data[9 + length :]
            yield name.decode(), value.decode()

    def entry(self, words):
        return wait_for(lambda: next((e for e in self.entries if words in e["MESSAGE"]), None), words)


class AnsibleTest(DeployerTestCase):
    def setUp(self):
        super().setUp()
        self.journal = Journal(self, self.net)
        # The first broker is down.
        brokers = f"guest:guest@{broker.ADDRESS}:5673,guest:guest@{broker.ADDRESS}:5672"
        self.write(
            NEUTRON_CONF,
            f"""
            [DEFAULT]
            use_stderr = False
            use_journal = True
            transport_url = rabbit://{brokers}//?ssl=0
            [agent]
            report_interval = 60
            root_helper = sudo /usr/local/bin/neutron-rootwrap /etc/neutron/rootwrap.conf
            root_helper_daemon = sudo /usr/local/bin/neutron-rootwrap-daemon /etc/neutron/rootwrap.conf
            """,
        )
        self.write(L3_AGENT_INI, OF_THE_TEST, "[AGENT]\navailability_zone = zone1\n")

    def assert_journalled(self, agent):
        entry = self.journal.entry(STARTED)
        self.assertEqual(("6", "neutron-l3-agent"), (entry["PRIORITY"], entry["SYSLOG_IDENTIFIER"]))
        self.assertEqual("", agent.output())

    def test_on_open_vswitch_without_the_systemd_bindings(self):
        self.assertIn("ModuleNotFound", self.net.run(VENV / "bin/python", "-c", "import systemd").stderr)
        switch = self.useFixture(Switch(self.net.host))
        self.net.host.stop()
        self.write(
            L3_AGENT_INI,
            OF_THE_TEST.replace("linuxbridge", "openvswitch\n    ovs_use_veth = True"),
            f"[OVS]\novsdb_connection = {switch.connection}\ndatapath_type = netdev\n",
            "[AGENT]\navailability_zone = zone1\n",
        )
        site = self.site(self.net)
        agent = self.start_by_link(TWO_FILES)
        # The L2 agent's part.
        for tag, port in enumerate((site.router.gateway, site.router.interfaces[0]), 1):
            self.net.host.netns.ip(
                f"link add cable{tag} up master {bridge_name(port.network.id)} type veth peer name ovs{tag}",
                f"link set ovs{tag} up",
            )
            wiring = f"set Port {tap(port)} tag={tag} -- clear Port {tap(port)} vlan_mode trunks"
            switch.vsctl(f"add-port br-int ovs{tag} tag={tag} -- {wiring}")
        for guest in (site.vm, site.outside):
            # The userspace datapath does not finish checksums.
            guest.run("ethtool", "-K", "eth0", "tx", "off")
        self.assert_routes(site)
        self.assert_journalled(agent)
        zones = {state["availability_zone"] for name, state in self.neutron.reports if name == "report_state"}
        self.assertEqual({"zone1"}, zones)
        self.assertNotIn("log", self.assert_healthy(*TWO_FILES.split(), user="neutron")["warning"])

    def test_with_the_systemd_bindings(self):
        bindings = self.cloud.directory / "bindings"
        bindings.mkdir()
        (bindings / "systemd").symlink_to("/usr/lib/python3/dist-packages/systemd")
        site = self.site(self.net)
        agent = self.start_by_link(TWO_FILES, environment={"PYTHONPATH": str(bindings)})
        self.assertIn(
            "/systemd/_journal", Path(f"/proc/{agent.pid}/maps").read_text(), "install python3-systemd"
        )
        self.assert_routes(site)
        self.assert_journalled(agent)

    def test_a_long_entry_of_many_lines_arrives_whole(self):
        for message in ("two\nPRIORITY=0", "long\n" * 200_000):
            self.net.host.call(journal.send, message, PRIORITY=3)
            self.assertEqual({"MESSAGE": message, "PRIORITY": "3"}, self.journal.entry(message[:4]))


class PackagesTest(DeployerTestCase):
    def test_rdo_is_switched_with_no_flag_typed(self):
        line = (
            "--config-file /usr/share/neutron/neutron-dist.conf --config-dir /usr/share/neutron/l3_agent "
            f"--config-file {NEUTRON_CONF} --config-dir /etc/neutron/conf.d/common "
            "--config-dir /etc/neutron/conf.d/neutron-l3-agent --log-file /var/log/neutron/l3-agent.log"
        )
        self.write("/usr/share/neutron/neutron-dist.conf", f"[agent]\nroot_helper = {ROOTWRAP}\n")
        self.write(NEUTRON_CONF, f"[DEFAULT]\ntransport_url = {self.server.url}\n")
        self.write(L3_AGENT_INI, OF_THE_TEST)
        self.net.run("mkdir", "-p", *re.findall(r"--config-dir (\S+)", line))
        self.net.run("ln", "-s", L3_AGENT_INI, "/usr/share/neutron/l3_agent/l3_agent.conf")
        site = self.site(self.net)
        stock = operator.start_stock(self.net, *line.split())

        # Root asks, and is told what the agent's user would meet.
        found = operator.doctor(self.net)
        self.assertEqual(["privileges"], list(found["error"]))
        self.assertIn(line, found["ok"]["flags"])
        self.allow()
        self.assertEqual({"other agent"}, set(self.assert_healthy()["warning"]) - {"neighbours", "conntrack"})
        saved = self.succeed("snapshot", "--json", self.cloud.directory / "saved")
        self.assertEqual(1, json.loads(saved.stdout)["routers"])
        self.assertEqual(
            [], [line for line in saved.stderr.splitlines() if not re.match("asking|1 of 1", line)]
        )
        self.assertEqual([], list(self.net.path("/var/log/neutron").iterdir()))

        drop_in = self.succeed("host-files", "unit").stdout
        stock.stop()
        self.start_by_drop_in(drop_in)
        self.assert_routes(site)
        self.assertIn(STARTED, self.logged("/var/log/neutron/l3-agent.log"))

    def test_debian_and_the_commands_without_flags(self):
        self.ownership = (0o640, "neutron")
        self.directory("/etc/neutron", "770")
        self.write(NEUTRON_CONF, f"[agent]\nroot_helper = {ROOTWRAP}\n")
        self.write(L3_AGENT_INI, OF_THE_TEST)
        own = f"[DEFAULT]\ntransport_url = {self.server.url}\n"
        self.write("/etc/neutron/agent.conf.d/site.conf", own)
        line = (
            f"--config-file={NEUTRON_CONF} --config-dir=/etc/neutron/agent.conf.d "
            f"--config-file={L3_AGENT_INI} --log-file=/var/log/neutron/neutron-l3-agent.log"
        )
        site = self.site(self.net, name="web")
        stock = operator.start_stock(self.net, *line.split(), forked=True)
        self.allow()
        drop_in = self.succeed("host-files", "unit").stdout
        stock.stop()
        agent = self.start_by_drop_in(drop_in)
        self.assert_routes(site)
        self.assertIn(STARTED, self.logged("/var/log/neutron/neutron-l3-agent.log"))
        self.assertEqual(drop_in, self.succeed("host-files", "unit").stdout)

        # With the agent stopped, its last flags count.
        self.assertEqual(0, agent.stop())
        before = self.logged("/var/log/neutron/neutron-l3-agent.log")
        self.assertEqual(drop_in, self.succeed("host-files", "unit").stdout)
        # The usual two files alone would now be refused.
        self.write(NEUTRON_CONF, "[DEFAULT]\ninterface_driver = none\n")
        self.write(L3_AGENT_INI, "")
        self.write("/etc/neutron/agent.conf.d/z.conf", OF_THE_TEST)
        self.assertIn("1 namespaces are ready", self.succeed("handback", "--force", "--timeout", "0").stdout)
        self.assertEqual(before, self.logged("/var/log/neutron/neutron-l3-agent.log"))
        self.assertIn("no agent runs here", self.succeed("host-files", "unit").stderr)

    def test_juju_with_the_ha_health_check(self):
        self.write(
            NEUTRON_CONF, f"[DEFAULT]\ntransport_url = {self.server.url}\n[AGENT]\nroot_helper = {ROOTWRAP}\n"
        )
        self.write(L3_AGENT_INI, OF_THE_TEST, "[DEFAULT]\nha_vrrp_health_check_interval = 5\n")
        site = self.site(self.net, ha=True)
        log = "/var/log/neutron/neutron-l3-agent.log"
        self.start_by_link(f"--config-file={NEUTRON_CONF} --config-file={L3_AGENT_INI} --log-file={log}")
        self.assert_routes(site)
        wait_for(lambda: site.router.ha_states == {"net1": "active"}, "the report")
        self.assertIn(STARTED, self.logged(log))


class DevStackTest(DeployerTestCase):
    state_path = "/opt/stack/data/neutron"

    def test_relative_paths_and_plain_sudo(self):
        self.write(
            "/opt/stack/neutron.conf",
            f"[DEFAULT]\ntransport_url = {self.server.url}\nstate_path = {self.state_path}\n",
        )
        self.write("/opt/stack/l3_agent.ini", OF_THE_TEST)
        flags = ["--config-file", "neutron.conf", "--config-file", "l3_agent.ini"]
        site = self.site(self.net, name="web")
        stock = operator.start_stock(self.net, *flags, cwd="/opt/stack")
        self.allow(through="sudoers")
        stock.stop()
        agent = self.start(VENV / "bin/l3agent", "run", *flags, cwd="/opt/stack")
        self.assert_routes(site)
        self.assertIn(STARTED, agent.output())
        self.assertIn("programmed", self.succeed("status").stdout)
        self.assertIn(site.router.gateway.ipv4, self.succeed("show", "web", user="neutron").stdout)
        self.assertIn("web", self.net.l3agent("drain").stdout)
