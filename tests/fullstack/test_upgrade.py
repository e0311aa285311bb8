"""From an earlier release to the checkout, in place and under traffic."""

import contextlib
import functools
import json
import os
import re
import urllib.request

import fixtures
from prometheus_client.parser import text_string_to_metric_families

from lab import metadata, services
from lab.api import L3_AGENT
from lab.config import METADATA_IPV4
from lab.fabric import OUTSIDE_IPV4, OUTSIDE_IPV6
from lab.traffic import Pinger, Poller
from lab.waiting import wait_equal
from tests.fullstack import base
from tests.fullstack.base import together
from tests.fullstack.services import CONNECTIONS, ServicesTestCase
from tests.fullstack.tenants import (
    EXTERNAL_IPV4,
    EXTERNAL_IPV6,
    KINDS,
    Tenant,
    fail_over_under_streams,
    undisturbed,
    wait_paths,
    wait_working,
)
from tests.fullstack.upgrade_support import RELEASED, TODAY, plugin_replies, shape

PLUGIN = "l3agent-router"
HOSTS = ("net1", "net2", "cmp1", "cmp2")
DAEMONS = {"keepalived", "conntrackd", "radvd", "haproxy"}
METRICS_PORT = 9102
SNAPSHOT = "/var/lib/neutron/released-snapshot"


def start_agent(host, venv):
    host.stop_agent()
    environment = {"PATH": f"{venv / 'bin'}:{os.environ['PATH']}"}
    host.service("l3agent").start([venv / "bin/l3agent", "run", *host.config_flags], environment)
    host.wait_ready()


def ask(machine, venv, *words):
    """A command's exit status and its JSON."""
    script = '"$@" --json; echo $?'
    printed, _, status = (
        machine.run("sh", "-c", script, "sh", venv / "bin/l3agent", *words).rstrip().rpartition("\n")
    )
    return int(status), json.loads(printed or "null")


def wiring(host):
    """Each device with its index, and the switch's rows: a port that is plugged again gets new ones."""
    found = {
        f"{name} {link['ifname']} {link['ifindex']}"
        for name in host.namespaces()
        for link in host.namespace(name).show("link")
    }
    for table, columns in (("Port", "name,_uuid,tag"), ("Interface", "name,_uuid,ofport")):
        found.update(host.vsctl(f"--format=csv --no-headings --columns={columns} list {table}").splitlines())
    return found


def daemons(host):
    """The name and id of each daemon. haproxy takes a new config by handing its listeners to a successor."""
    rows = [line.split(None, 2) for line in host.run("ps", "-eo", "pid=,ppid=,comm=").splitlines()]
    names = {pid: name for pid, _, name in rows}
    return sorted(
        (name, None if name == "haproxy" else pid)
        for pid, parent, name in rows
        if name in DAEMONS and names.get(parent) != name
    )


def metrics(host):
    """The type, name and labels of each sample. A probe that fails raises."""
    with host.netns.entered():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        pages = {
            page: opener.open(f"http://127.0.0.1:{METRICS_PORT}/{page}").read().decode()
            for page in ("live", "ready", "metrics")
        }
    return {
        f"{family.type} {sample.name} {sorted((sample.labels | {'version': 'any'}).items())}"
        for family in text_string_to_metric_families(pages["metrics"])
        for sample in family.samples
    }


class UpgradeTest(base.LabTestCase):
    def setUp(self):
        super().setUp()
        lab = self.lab
        together(*(host.stop_agent for host in lab.hosts))
        # The tests that follow restart the server and the agents, whose configs are not theirs.
        lab.server.use(PLUGIN, venv=RELEASED)
        lab.wipe()
        self.addCleanup(lab.wipe)
        for agent in self.api.find("agents", agent_type=L3_AGENT):
            if agent["host"] not in HOSTS:
                self.api.delete("agents", agent["id"])
        self.hosts = together(*(functools.partial(self.install_release, name) for name in HOSTS))
        self.net1, self.net2, self.cmp1, self.cmp2 = self.hosts

        self.external = self.api.external_network(EXTERNAL_IPV4, EXTERNAL_IPV6)
        self.tenants = [
            Tenant(lab, self.external, number, kind, ipv6=1) for number, kind in enumerate(KINDS, 1)
        ]
        self.ha_tenants = [tenant for tenant in self.tenants if tenant.router["ha"]]
        for tenant in self.ha_tenants:
            tenant.wait_standby_ready()
            tenant.wait_active()
        wait_working(*self.tenants)

    def install_release(self, name):
        config = base.agent_config(name)
        config["l3agent"]["metrics_port"] = METRICS_PORT
        host = self.lab.use_host(name, None, config)
        start_agent(host, RELEASED)
        return host

    def upgrade(self, *hosts):
        together(*(functools.partial(start_agent, host, TODAY) for host in hosts))

    def outputs(self, venv):
        """By command, on net1: the exit status, and the shape of the JSON."""
        host, legacy, dvr_ha = self.net1, self.tenants[0], self.tenants[-1]
        cloud = ["--os-cloud", "lab"]
        host.run("sh", "-c", "rm -rf /run/up; mkdir -p /run/up/none; echo [] >/run/up/none/sync_routers.json")
        commands = {
            "status": host.config_flags,
            "show": [dvr_ha.name, *host.config_flags],
            "trace": [legacy.name, legacy.inner.ipv4, OUTSIDE_IPV4, "--tcp", "80", *host.config_flags],
            "doctor": host.config_flags,
            # A router without HA stays where it is.
            "drain": [legacy.name, *host.config_flags],
            "snapshot": ["/run/up/saved", *host.config_flags],
            "plan": ["--prune", "/run/up/none", *host.config_flags],
            "bindings": [dvr_ha.name, *cloud],
            "bindings --audit": cloud,
            "segments explain": ["--router", legacy.name, *cloud],
        }
        found = {}
        for command, arguments in commands.items():
            machine = self.lab.control if cloud[0] in arguments else host
            status, printed = ask(machine, venv, *command.split(), *arguments)
            self.assertIsNotNone(printed, f"{venv}: {command}")
            found[command] = {f"exit status {status}", *shape(printed)}
        return found | {"metrics": metrics(host)}

    def replies(self):
        """By method: the shape of the plugin's reply to the release's call."""
        replies = plugin_replies(self.net1.config_file)
        return {method: shape(reply) for method, reply in replies.items()}

    def assert_kept(self, before, after):
        lost = {name: sorted(items - after[name]) for name, items in before.items()}
        self.assertEqual({}, {name: items for name, items in lost.items() if items})

    def assert_changes_take_effect(self, number):
        """Each router gets a route, which each of its namespaces on each host must take."""
        destination = f"192.0.2.{100 + number}"
        for tenant in self.tenants:
            routes = [{"destination": f"{destination}/32", "nexthop": tenant.inner.ipv4}]
            self.api.update("routers", tenant.id, routes=routes)

        def lacking():
            places = [(self.lab.host(name), t.edge) for t in self.tenants for name in t.holders()]
            distributed = [tenant for tenant in self.tenants if tenant.router["distributed"]]
            places += [(host, f"qrouter-{t.id}") for t in distributed for host in (self.cmp1, self.cmp2)]
            self.assertEqual(8, len(places))
            routes = {(host.name, name): host.namespace(name).show("route") for host, name in places}
            return [place for place, found in routes.items() if destination not in str(found)]

        wait_equal([], lacking, "the new routes")

    @contextlib.contextmanager
    def guest_services_undisturbed(self):
        """Fail unless every request for metadata and every ping over IPv6 is answered."""
        with contextlib.ExitStack() as stack:
            for host in self.hosts:
                stack.enter_context(metadata.Backend(host))
            paths = {
                tenant.name: (
                    functools.partial(metadata.request, tenant.inner, METADATA_IPV4, timeout=20),
                    {"X-Forwarded-For": [tenant.inner.ipv4], "X-Neutron-Router-ID": [tenant.id]},
                )
                for tenant in self.tenants
            }
            wait_paths(paths, "metadata")
            pollers = {name: stack.enter_context(Poller(probe, 0.5)) for name, (probe, _) in paths.items()}
            pingers = {t.name: stack.enter_context(Pinger(t.inner, OUTSIDE_IPV6, 0.1)) for t in self.tenants}
            yield
        for name, (_, right) in paths.items():
            self.assertEqual({str(right)}, set(map(str, pollers[name].results)))
        self.assertEqual({}, {name: pinger.gaps() for name, pinger in pingers.items() if pinger.lost})

    def test_rolling_upgrade_disturbs_nothing_and_keeps_what_users_rely_on(self):
        first = (self.net1, self.cmp1)
        self.useFixture(fixtures.EnvironmentVariable("OS_CLIENT_CONFIG_FILE", str(self.lab.clouds_yaml)))
        outputs, replies = together(lambda: self.outputs(RELEASED), self.replies)
        for host in first:
            self.addCleanup(host.run, "rm", "-rf", SNAPSHOT)
            self.assertEqual(0, ask(host, RELEASED, "snapshot", SNAPSHOT, *host.config_flags)[0])

        with undisturbed(self, *self.tenants, interval=0.05), self.guest_services_undisturbed():
            before = {host: (wiring(host), daemons(host)) for host in self.hosts}
            self.assertEqual(DAEMONS, {name for name, _ in before[self.net1][1]})

            # As the changelog says: a plugin that the new `doctor` does not find is upgraded first.
            if "per-component" not in str(ask(self.net1, TODAY, "doctor", *self.net1.config_flags)):
                self.lab.server.use(PLUGIN)
            self.upgrade(*first)
            for host in first:
                status, plan = ask(host, TODAY, "plan", "--prune", SNAPSHOT, *host.config_flags)
                self.assertEqual((0, [], []), (status, plan["changes"], plan["errors"]))
            self.assert_kept(outputs, self.outputs(TODAY))
            self.assert_changes_take_effect(1)

            # Now the release's agents, on the other two hosts, have today's plugin.
            self.lab.server.use(PLUGIN)
            self.assert_kept(replies, self.replies())
            self.assert_changes_take_effect(2)

            self.upgrade(self.net2, self.cmp2)
            self.assert_changes_take_effect(3)
            for host, (ports, processes) in before.items():
                self.assertEqual(set(), ports ^ wiring(host), host.name)
                wait_equal(processes, functools.partial(daemons, host), f"the same daemons on {host.name}")
                status, printed = ask(host, TODAY, "status", *host.config_flags)
                self.assertEqual((0, "per-component"), (status, printed["protocol"]))

        # The daemons that the release started obey today's agent.
        fail_over_under_streams(*self.ha_tenants)
        self.lab.wipe()
        ids = [tenant.id for tenant in self.tenants]
        wait_equal({}, lambda: base.leftovers(self.hosts, *ids), "all that the release made to be gone")


class VpnUpgradeTest(ServicesTestCase):
    """The first release has no VPN, and tools/parts.sh leaves this out for it."""

    plugin, hosts, extensions = PLUGIN, ("net1", "cmp1", "cmp2"), "vpnaas"

    @classmethod
    def build(cls, lab):
        lab.server.use(PLUGIN, services.server(PLUGIN), RELEASED)
        for name in cls.hosts:
            start_agent(lab.host(name), RELEASED)
        external = lab.api.external_network(EXTERNAL_IPV4)
        kinds = ("legacy", "dvr", "legacy", "legacy")
        cls.tenants = [Tenant(lab, external, number, kind) for number, kind in enumerate(kinds, 1)]
        wait_working(*cls.tenants)

    def test_a_tunnel_that_fits_its_policy_keeps_its_sas_and_plan_names_another(self):
        self.use_up()
        (legacy, dvr, *others), net1 = self.tenants, self.lab.host("net1")
        kept = self.tunnel(legacy, dvr, first="response-only")
        self.wait_status("ACTIVE", CONNECTIONS, *kept)
        sas = self.finished_sas()
        ended = self.tunnel(*others, first="response-only", encapsulation_mode="transport")
        self.wait_status("ACTIVE", CONNECTIONS, *ended)
        paths = [(legacy.inner, dvr.public), (dvr.inner, legacy.public)]
        for path in paths:
            self.wait_tunnelled(*path)
        self.lab.wait_settled()

        self.addCleanup(net1.run, "rm", "-rf", SNAPSHOT)
        self.assertEqual(0, ask(net1, TODAY, "snapshot", SNAPSHOT, *net1.config_flags)[0])
        plan = ask(net1, TODAY, "plan", SNAPSHOT, *net1.config_flags)[1]
        named = {
            re.match(r"SA of ([^:]+)", row["what"])[1]
            for row in plan["changes"]
            if row["what"].startswith("SA of")
        }
        self.assertEqual(("affects traffic", {each["id"] for each in ended}), (plan["verdict"], named))

        with contextlib.ExitStack() as stack:
            pingers = [stack.enter_context(Pinger(source, target.ipv4, 0.05)) for source, target in paths]
            for name in reversed(self.hosts):
                start_agent(self.lab.host(name), TODAY)
            self.wait_status("ERROR", CONNECTIONS, *ended)
        self.assertEqual(([[], []], sas), ([pinger.gaps() for pinger in pingers], self.finished_sas()))
        self.wait_status("ACTIVE", CONNECTIONS, *kept)
        self.assertNotIn(
            "32767:\tfrom 10.", self.lab.host("cmp1").namespace(f"qrouter-{dvr.id}").run("ip", "rule")
        )
