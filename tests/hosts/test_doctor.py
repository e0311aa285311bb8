"""If `doctor` passes, `run` starts."""

import re
import socket

from lab.waiting import wait_for
from tests.hosts.support import operator, system
from tests.hosts.support.base import HostsTestCase
from tests.hosts.support.node import VENV

EXTRA = "/etc/neutron/extra.conf"
PORT = 9102
EXTENSION = """
class Failing:
    def consume_api(self, api): pass
    def initialize(self, connection, driver_type): raise RuntimeError("no licence")
"""
LOGGING = """
[loggers]
keys = root
[handlers]
keys = file
[formatters]
keys =
[logger_root]
handlers = file
[handler_file]
class = FileHandler
args = ("/var/log/roots.log",)
"""
# A config, or flags; and what both commands must name.
FAULTS = (
    ("[DEFAULT]\nagent_mode = dvr-snat", "agent_mode"),
    ("[DEFAULT]\nipv6_gateway = 2001:db8::1", "ipv6_gateway"),
    ("[DEFAULT]\ninterface_driver = midonet", "interface_driver"),
    ("[DEFAULT]\ntransport_url = pigeon://loft/", "transport_url"),
    ("[DEFAULT]\nrpc_response_timeout = soon", "rpc_response_timeout"),
    (["--config-dir", "/nowhere"], "/nowhere"),
    (["--log-file", "/var/log/neutron/roots.log"], "roots.log"),
    (["--log-dir", "/nowhere"], "/nowhere"),
    ("[DEFAULT]\nlog_config_append = /etc/neutron/logging.conf", "roots.log"),
    ("[DEFAULT]\nuse_journal = true\nsyslog_log_facility = LOG_ATTIC", "facility"),
    ("[oslo_reports]\nfile_event_handler = /nowhere", "file_event_handler"),
    ("[agent]\nextensions = failing", "no licence"),
    ("[DEFAULT]\npd_confs = /opt/pd", "prefix delegation"),
    ("[DEFAULT]\nstate_path = /opt/read-only", "Read-only file system"),
    ("[DEFAULT]\nstate_path = /opt/site/acme.py/state", "Not a directory"),
    ("[DEFAULT]\nstate_path = /opt/taken", "l3agent.sock"),
    (f"[l3agent]\nmetrics_port = {PORT}", "already in use"),
    ("[l3agent]\nmetrics_port = 80", "Permission denied"),
    ("[agent]\nroot_helper = doas", "doas"),
    ("[privsep_l3agent]\nuser = nobody-at-all", "dataplane"),
)


class DoctorTest(HostsTestCase):
    def setUp(self):
        super().setUp()
        self.net = self.node()
        self.net.allow()

    def lay_traps(self):
        node, uuid = self.net, "7e2cfac9-2b6b-426b-b58e-84dad6fac452"
        node.write("/opt/site/acme.py", EXTENSION)
        node.write("/opt/site/acme-1.dist-info/METADATA", "Name: acme\nVersion: 1\n")
        node.write(
            "/opt/site/acme-1.dist-info/entry_points.txt",
            "[neutron.agent.l3.extensions]\nfailing = acme:Failing\n",
        )
        node.write("/var/log/neutron/roots.log", "")
        node.write("/etc/neutron/logging.conf", LOGGING)
        node.write(f"/opt/pd/{uuid}:{uuid}:qr-1/pid", "")
        node.host.run("install", "-d", "-o", "neutron", "/opt/taken", "/opt/taken/l3agent.sock")
        # As after a fault of the disk: an agent has run here before.
        node.write("/opt/read-only/l3agent.lock", "")
        node.host.run("chown", "-R", "neutron", "/opt/read-only")
        node.host.run("mount", "--bind", "-o", "ro", "/opt/read-only", "/opt/read-only")
        listener = self.cloud.exit_stack.enter_context(
            node.host.netns.socket(socket.AF_INET, socket.SOCK_STREAM)
        )
        listener.bind(("", PORT))
        listener.listen()

    def test_whatever_stops_run_is_an_error(self):
        self.lay_traps()
        how = {"user": "neutron", "environment": {"PYTHONPATH": "/opt/site"}}
        for fault, cause in FAULTS:
            self.net.write(EXTRA, fault if isinstance(fault, str) else "")
            flags = [*self.net.flags, *(["--config-file", EXTRA] if isinstance(fault, str) else fault)]
            self.assertIn(cause, self.first_error(*flags, **how), fault)
            done = self.net.l3agent("run", *flags, **how)
            self.assertEqual((2, 1), (done.returncode, len(done.stderr.splitlines())), (fault, done.stderr))
            self.assertIn(cause, done.stderr)

    def first_error(self, *flags, **how):
        """The checks after it take longer, and are not waited for."""
        doctor = self.net.spawn(VENV / "bin/l3agent", "doctor", *flags, **how)
        error = re.compile(r"(?m)^error .*\n")
        wait_for(
            lambda: doctor.popen.poll() is not None or error.search(doctor.output()), "doctor", step=0.05
        )
        doctor.kill()
        return "".join(error.findall(doctor.output())[:1])

    def test_it_passes_beside_our_agent_and_leaves_no_file(self):
        self.net.configure(l3agent={"metrics_port": PORT})
        flags = [*self.net.flags, "--log-file", "/var/log/neutron/l3.log", "--nodebug"]
        self.assertEqual({}, operator.doctor(self.net, *flags)["error"])
        self.assertEqual(
            [], [*self.net.path("/var/log/neutron").iterdir(), *self.net.host.state_path.iterdir()]
        )
        agent = self.net.start(*flags, user="neutron")
        found = operator.doctor(self.net)
        self.assertEqual({}, found["error"])
        self.assertIn(f"l3agent (process {agent.pid})", found["ok"]["flags"])
        self.assertIn(str(PORT), found["ok"]["metrics"])

    def test_a_daemon_counts_if_the_config_needs_it(self):
        self.net.configure(DEFAULT={"enable_metadata_proxy": True})
        self.net.write("/opt/broken", "#!/bin/sh\necho no good >&2\nexit 1\n", 0o755)
        self.net.write("/opt/absent", "")
        for program, stand_in in (
            ("keepalived", "absent"),
            ("conntrackd", "broken"),
            ("radvd", "broken"),
            ("haproxy", "broken"),
        ):
            self.net.host.call(system.mount, f"/opt/{stand_in}", f"/usr/sbin/{program}", flags=0x1000)
        errors = operator.doctor(self.net, *self.net.flags)["error"]
        # By default the agent starts any conntrackd that is installed.
        self.assertEqual({"keepalived", "conntrackd", "haproxy", "radvd"}, set(errors))
        self.net.configure(DEFAULT={"ha_conntrackd_enabled": False})
        self.assertNotIn("conntrackd", operator.doctor(self.net, *self.net.flags)["error"])
        self.net.configure(DEFAULT={"enable_metadata_proxy": False, "agent_mode": "dvr"})
        self.net.host.call(system.mount, "/opt/absent", "/usr/sbin/radvd", flags=0x1000)
        found = operator.doctor(self.net, *self.net.flags)
        self.assertEqual({}, found["error"])
        self.assertIn("radvd", found["warning"])

    def test_a_port_that_the_linux_bridge_agent_has_is_an_error(self):
        router = self.site(self.net).router
        bound = {"binding:vif_type": "bridge", "binding:host_id": self.net.name}
        router.overrides["_interfaces"] = [router.interfaces[0].describe() | bound]
        self.assertIn("Linux bridge", operator.doctor(self.net, *self.net.flags)["error"]["compatibility"])
        self.assertEqual(2, self.net.l3agent("run", *self.net.flags).returncode)

    def test_whose_flags_it_takes(self):
        def unit():
            return self.net.l3agent("host-files", "unit")

        self.net.write("/etc/neutron/a b.conf", "")
        stranger = operator.start_stock(self.net, "--config-file", "/etc/neutron/a b.conf", user="daemon")
        self.assertIn("no agent runs here", unit().stderr)
        stranger.kill()
        stock = operator.start_stock(
            self.net, "-d", "--config-file", "/etc/neutron/a b.conf", "--nouse-syslog"
        )
        self.assertIn('run -d --config-file "/etc/neutron/a b.conf" --nouse-syslog\n', unit().stdout)
        self.net.path("/etc/neutron/a b.conf").unlink()
        self.assertIn(f"(process {stock.pid}) reads /etc/neutron/a b.conf, which is not here", unit().stderr)
