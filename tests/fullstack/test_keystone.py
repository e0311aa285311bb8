"""The commands for the whole cloud, on the controller and behind Keystone. The lab keeps its Keystone."""

import datetime
import functools
import gzip
import json
import socket
import subprocess
from pathlib import Path

from lab import keystone, probes
from lab.fabric import OUTSIDE_IPV4
from lab.release import L3AGENT_VENV
from lab.waiting import DEADLINE, wait_equal, wait_for
from tests.fullstack import base
from tests.fullstack.tenants import EXTERNAL_IPV4, Tenant, wait_working

LOG = "/var/lib/neutron/nat.log"
POLICY = {"oslo_policy": {"policy_file": Path(__file__).with_name("operator_policy.yaml")}}
UNUSED = "203.0.113.254"
NOT_AN_ADMINISTRATOR, WRONG_SCOPE = "does not take these credentials for an administrator's", "system's"


def write_clouds(lab):
    """Make the users, and return a clouds.yaml with an entry for each."""

    def id_of(collection, name, **fields):
        kind = collection.removesuffix("s")
        found = lab.keystone.request("GET", f"{collection}?name={name}")[collection]
        body = {kind: {"name": name, **fields}}
        return (found[0] if found else lab.keystone.request("POST", collection, body)[kind])["id"]

    clouds = {"admin": keystone.ADMINISTRATOR}
    login = {key: keystone.ADMINISTRATOR[key] for key in ("auth_url", "password", "user_domain_name")}
    own, other = id_of("projects", "admin"), id_of("projects", "other", domain_id="default")
    for name, roles, target, scope in (
        ("reader", ["reader"], f"projects/{own}", {"project_id": own}),
        ("operator", ["reader", "operator"], f"projects/{other}", {"project_id": other}),
        ("system", ["admin"], "system", {"system_scope": "all"}),
    ):
        user = id_of("users", name, password=login["password"])
        for role in roles:
            lab.keystone.request("PUT", f"{target}/users/{user}/roles/{id_of('roles', role)}")
        clouds[name] = {"username": name, **login, **scope}
    path = lab.directory / "etc" / "users.yaml"
    path.write_text(json.dumps({"clouds": {name: {"auth": auth} for name, auth in clouds.items()}}))
    return path, other


class KeystoneTest(base.ScenarioTestCase):
    server_config = POLICY

    @staticmethod
    def agent_config(name):
        logging = {"agent": {"extensions": "snat_log"}, "network_log": {"local_output_log_base": LOG}}
        return base.agent_config(name) | logging

    def setUp(self):
        base.shared_lab().use_keystone()
        super().setUp()

    @classmethod
    def build(cls, lab):
        cls.clouds, cls.operators_project = write_clouds(lab)
        cls.tenant = Tenant(lab, lab.api.external_network(EXTERNAL_IPV4), 1, "dvr")
        wait_working(cls.tenant)

    def l3agent(self, *words, user="admin"):
        """The exit status, and all that it prints."""
        has_config = words[0] not in ("bindings", "segments")
        flags = ["--config-file", self.lab.server.config_file] if has_config else []
        environment = ["env", f"OS_CLIENT_CONFIG_FILE={self.clouds}", f"OS_CLOUD={user}", "no_proxy=*"]
        command = self.lab.control.command(*environment, L3AGENT_VENV / "bin/l3agent", *words, *flags)
        done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
        return done.returncode, done.stdout + done.stderr

    def ask(self, *words):
        status, text = self.l3agent(*words, "--cloud", "--json")
        self.assertNotEqual(2, status, text)
        return status, json.loads(text)

    def connect(self, vm):
        """Open a connection to the outside. Returns the address and port that it has there, and the time."""
        server = probes.listener(self.lab.outside, OUTSIDE_IPV4)
        client = vm.socket(socket.AF_INET, socket.SOCK_STREAM)
        for each in (server, client):
            self.addCleanup(each.close)
            each.settimeout(DEADLINE)
        client.connect((OUTSIDE_IPV4, server.getsockname()[1]))
        connection, peer = server.accept()
        self.addCleanup(connection.close)
        return "{}:{}".format(*peer), datetime.datetime.now(datetime.UTC).isoformat()

    def who(self, endpoint, at):
        status, answer = self.ask("who", endpoint, "--at", at)
        return status, [
            (c["host"], c["fixed_address"], c["port"] and c["port"]["id"]) for c in answer["connections"]
        ]

    def test_only_an_administrator_gets_a_verdict(self):
        address = self.tenant.address
        commands = (
            ("segments", "audit"),
            ("segments", "sync", "--apply"),
            ("bindings", "--audit"),
            ("bindings", "--repair"),
            ("drain", "--host", "net1", "--move"),
            ("rebalance", "--move", "--apply"),
            ("where", UNUSED, "--cloud"),
            ("check", address, "--cloud"),
            ("who", address, "--cloud"),
            ("top", "--cloud"),
            ("status", "--cloud"),
        )
        causes = {"reader": NOT_AN_ADMINISTRATOR, "operator": NOT_AN_ADMINISTRATOR, "system": WRONG_SCOPE}
        for words in commands:
            results = base.together(*(functools.partial(self.l3agent, *words, user=user) for user in causes))
            for (user, cause), (status, text) in zip(causes.items(), results, strict=True):
                self.assertEqual((2, True), (status, cause in text), f"{user}: {words}: {text}")
        self.assertEqual(["net1"], [host.name for host in self.tenant.members()])
        for words, wanted, said in (
            (("segments", "audit"), 0, "Errors and warnings: 0"),
            (("bindings", "--audit"), 0, "every router is bound rightly"),
            (("drain", "--host", "net1", "--move", "--dry-run"), 0, "net2"),
            (("rebalance", "--move"), 0, "nothing to move"),
            (("check", address, "--cloud"), 0, "): works\n"),
            (("where", address, "--cloud"), 0, "cmp1"),
            (("where", UNUSED, "--cloud"), 1, "no port or floating IP has"),
        ):
            status, text = self.l3agent(*words)
            self.assertEqual((wanted, True), (status, said in text), f"{words}: {text}")

    def test_where_says_that_its_view_is_partial(self):
        fields = {"project_id": self.operators_project}
        network = self.api.create("networks", **fields)
        self.api.subnet(network, "10.1.0.0/24", **fields)
        twin = {"ip_address": self.tenant.inner.ipv4}
        port = self.api.create("ports", network_id=network["id"], fixed_ips=[twin], **fields)
        status, text = self.l3agent("where", twin["ip_address"], "--cloud", "--json", user="operator")
        answer = json.loads(text)
        self.assertEqual((0, [port["id"]]), (status, [match["port"]["id"] for match in answer["matches"]]))
        self.assertIn(NOT_AN_ADMINISTRATOR, answer["notes"][0])
        answer = self.ask("where", twin["ip_address"])[1]
        self.assertEqual((2, []), (len(answer["matches"]), answer["notes"]))

    def test_who_finds_the_host_that_had_the_address_then(self):
        tenant = self.tenant
        inner, public = self.connect(tenant.inner), self.connect(tenant.public)
        on_net1 = (0, [("net1", tenant.inner.ipv4, tenant.inner.id)])
        wait_equal(on_net1, lambda: self.who(*inner), "the connection and its port")
        self.assertEqual((0, [("cmp1", tenant.public.ipv4, tenant.public.id)]), self.who(*public))
        self.use_up()
        self.api.schedule(tenant.router, "net2")
        wait_equal(["net2"], lambda: [host.name for host in tenant.members()], "the router to move")
        self.assertEqual(on_net1, self.who(*inner))
        self.assertEqual((1, []), self.who(f"{UNUSED}:80", inner[1]))
        status, answer = self.ask("who", inner[0], "--at", "2020-01-01T00:00Z")
        short = [row["host"] for row in answer["missing"] if "reaches back only to" in row["reason"]]
        self.assertEqual((3, sorted(self.hosts)), (status, short))

    def test_a_search_of_a_huge_log_ends_in_time_and_the_agent_works_meanwhile(self):
        for host in map(self.lab.host, ("net1", "net2")):
            host.path(f"{LOG}.1.gz").write_bytes(gzip.compress(b"\n" * 10**7) * 500)
            self.addCleanup(host.path(f"{LOG}.1.gz").unlink)

        def searches():
            return self.lab.host("net1").run("pgrep", "-f", "l3agent.features.nat_log.files", check=False)

        def add_interface():
            wait_for(searches, "the search to begin")
            network = self.api.network("late", "10.9.0.0/24")
            self.api.request(
                "PUT", f"routers/{self.tenant.id}/add_router_interface", {"subnet_id": network["subnets"][0]}
            )
            namespace = self.lab.host("net1").namespace(f"qrouter-{self.tenant.id}")
            wait_for(
                lambda: any(each.startswith("10.9.0.1") for each in namespace.addresses()), "the interface"
            )
            return bool(searches())

        (status, answer), was_searching = base.together(
            lambda: self.ask("who", UNUSED, "--wait", 20), add_interface
        )
        late = [row["host"] for row in answer["missing"] if "takes more than 20 s" in row["reason"]]
        self.assertEqual((3, ["net1", "net2"], True, ""), (status, late, was_searching, searches()))

    def test_status_and_top_have_every_host_or_name_it(self):
        tenant = self.tenant
        inner = self.connect(tenant.inner)
        status, answer = self.ask("status")
        routers = {host["host"]: host["routers"] for host in answer["hosts"]}
        self.assertEqual(({"net1": 1, "net2": 0, "cmp1": 1, "cmp2": 1}, []), (routers, answer["missing"]))
        wait_equal(0, lambda: self.ask("status")[0], "every host to be ready")
        status, answer = self.ask("top")
        self.assertEqual((0, []), (status, answer["missing"]))
        self.assertIn(
            ("net1", tenant.inner.ipv4), [(row["host"], row["address"]) for row in answer["addresses"]]
        )

        base.use_hosts("net2", agent="stock")
        self.addCleanup(base.use_hosts, "net2", configure=self.agent_config)
        commands = (
            ("status",),
            ("top",),
            ("who", f"{UNUSED}:80", "--wait", 5),
            ("who", inner[0], "--wait", 5),
        )
        with base.paused("cmp2"):
            results = base.together(
                *(functools.partial(self.l3agent, *words, "--cloud") for words in commands)
            )
        self.assertEqual([3, 3, 3, 0], [status for status, _ in results], results)
        for _, text in results:
            self.assertRegex(
                text, "\nmissing: the agent on cmp2 did not answer .*\nmissing: net2 runs the stock agent\n$"
            )
        self.assertRegex(results[0][1], r"\ncmp1 +dvr .* yes +1 .*\nnet1 +dvr_snat .* yes +1 ")
        self.assertRegex(results[1][1], rf"\n{tenant.inner.ipv4} .* net1\n")
        self.assertRegex(results[2][1], "^unproven: ")
