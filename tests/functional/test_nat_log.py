"""`snat_log`, `l3agent who` and `l3agent where`."""

import datetime
import socket
import struct
import time
from pathlib import Path

from l3agent.errors import L3AgentError, ServerError
from l3agent.features.nat_log import lines
from l3agent.rpc.plugin_api import DIAGNOSIS_TOPIC, AgentApi
from lab import probes
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.operations import Broker, ask, operate, run
from tests.functional.support.sites import PATIENT, SiteTestCase, seen_as


class NatLogTestCase(SiteTestCase):
    """`public` has a floating IP, `plain` uses SNAT. Behind `other`, `twin` has `public`'s address."""

    def setUp(self):
        super().setUp()
        external, self.network, other = (
            self.cloud.network(c) for c in ("203.0.113.0/24", *["10.1.1.0/24"] * 2)
        )
        self.add_router(external, self.network, name="web")
        kind = {"distributed": self.distributed, "ha": self.ha}
        self.other = self.cloud.router(external, other, hosts=[self.net], name="other", **kind)
        self.public, self.plain, self.twin = (
            self.cloud.vm(n, self.compute) for n in (self.network, self.network, other)
        )
        self.floating = self.router.add_floating_ip(self.public).address
        for host in self.cloud.hosts.values():
            host.configure(
                {
                    "agent": {"extensions": "snat_log"},
                    "network_log": {"local_output_log_base": self.path(host)},
                }
            )
        self.build()
        for host in self.cloud.hosts.values():
            operate(self, host)

    def path(self, host):
        return self.cloud.directory / f"{host.name}.log"

    def lines(self, host, **wanted):
        found = map(lines.fields, self.path(host).read_text().splitlines())
        return [fields for fields in found if wanted.items() <= fields.items()]

    def connect(self, source, target, address):
        """A connection that is over. Returns its two ends as the target saw them, and when."""
        with (
            probes.listener(target, "0.0.0.0") as server,
            source.socket(socket.AF_INET, socket.SOCK_STREAM) as client,
        ):
            client.settimeout(PATIENT)
            client.connect((address, server.getsockname()[1]))
            connection, peer = server.accept()
            with connection:
                return peer, connection.getsockname(), datetime.datetime.now(datetime.UTC).isoformat()


class EachKind:
    def test_who_finds_the_vm_of_a_connection_that_has_ended_also_after_a_restart(self):
        for host, guest, router, namespace in (
            (self.net, self.plain, self.router, self.router.edge),
            (self.net, self.twin, self.other, self.other.edge),
            (self.compute, self.public, self.router, self.router.qrouter),
        ):
            # On a shared network the VM is another project's than the router.
            guest.port.project_id = f"owner of {guest.port.id}"
            (address, port), (_, far_port), at = self.connect(guest, self.outside, FAR[4])
            wanted = {"translated": f"{address}:{port}>{FAR[4]}:{far_port}", "router_id": router.id}
            wait_for(lambda h=host, w=wanted: self.lines(h, event="start", **w), "the start", PATIENT)
            named = {"event": "port", "port_id": guest.port.id}
            wait_for(lambda h=host, w=named: self.lines(h, **w), "its port", PATIENT)
            operate(self, host)
            host.namespace(namespace).run("conntrack", "--flush")
            wait_for(lambda h=host, w=wanted: self.lines(h, event="end", **w), "the end", PATIENT)
            (found,) = ask(host, "who", f"{address}:{port}", "--at", at, "--slack", 0.01)["connections"]
            self.assertEqual(
                (guest.ipv4, guest.port.id, router.id, guest.port.project_id, "outbound", "tcp", True),
                (
                    found["fixed_address"],
                    found["port"]["id"],
                    found["router_id"],
                    found["project_id"],
                    found["direction"],
                    found["protocol"],
                    found["start"] < found["end"],
                ),
            )
            self.assertEqual(1, run(host, "who", f"{address}:{port}", "--at", "2020-01-01T00:00:00Z")[0])

        warnings = self.compute.call(self.compute.engine.hand_back_consequences)
        self.assertIn("cannot start with snat_log", "".join(warnings))

        self.cloud.notify(self.router)
        _, (_, port), _ = self.connect(self.outside, self.public, self.floating)
        (found,) = wait_for(
            lambda: ask(self.compute, "who", f"{self.floating}:{port}")["connections"], "the line", PATIENT
        )
        self.assertEqual(
            (self.public.ipv4, "inbound", None), (found["fixed_address"], found["direction"], found["end"])
        )
        self.assertEqual(
            (self.public.port.project_id, self.public.port.id), (found["project_id"], found["port"]["id"])
        )

        self.neutron.routers.remove(self.router)
        self.cloud.notify(self.router)
        wait_for(lambda: self.lines(self.compute, event="gone"), "the router to go", PATIENT)
        self.assertEqual(
            1, run(self.compute, "who", f"{self.floating}:{port}", "--at", "2999-01-01T00:00Z")[0]
        )

    def test_where_gives_every_match_and_the_other_commands_take_an_address(self):
        def where(address, host=self.compute):
            matches = ask(host, "where", address)["matches"]
            return {
                (m["kind"], m["router_name"], m["project_id"], m["host"], m["port"] and m["port"]["id"])
                for m in matches
            }

        compute, public = self.compute.name, self.public.port.id
        self.assertEqual({("floating", "web", "project", compute, public)}, where(self.floating))
        self.assertEqual(
            {("gateway", "web", "project", "net1", None)}, where(self.router.gateway.ipv4, self.net)
        )
        self.assertEqual(
            {("fixed", "web", "project", "net1", self.plain.port.id)}, where(self.plain.ipv4, self.net)
        )
        self.assertEqual(
            {
                ("fixed", "web", "project", compute, public),
                ("fixed", "other", "project", "net1", self.twin.port.id),
            },
            where(self.public.ipv4),
        )
        self.assertEqual(1, run(self.compute, "where", "192.0.2.1")[0])

        for address in (self.floating, self.plain.ipv4):
            shown = ask(self.compute, "show", address)
            self.assertEqual((self.router.id, "project"), (shown["router_id"], shown["project_id"]))
        self.assertEqual(
            self.floating, ask(self.compute, "trace", self.floating, self.public.ipv4, FAR[4])["source"]
        )
        edge = next(
            c for c in ask(self.net, "show", "web")["components"] if c["namespace"] == self.router.edge
        )
        self.assertIn(("0.0.0.0/0", "203.0.113.1"), [(r["destination"], r["via"]) for r in edge["routes"]])
        self.assertEqual({1500}, {port["mtu"] for port in edge["ports"]})
        self.assertIn(
            "fits 2 routers",
            str(self.assertRaises(L3AgentError, run, self.compute, "show", self.public.ipv4)),
        )


class LegacyTest(EachKind, NatLogTestCase):
    def test_a_flood_costs_only_its_own_router_lines_and_they_are_counted(self):
        flood, ordinary = 30_000, []
        for guest in (self.plain, self.twin):
            self.assertTrue(seen_as(guest, self.outside, FAR[4]))
        self.addCleanup(self.edge.run, "conntrack", "--flush")
        with self.plain.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_UDP) as sender:
            for number in range(flood):
                sender.sendto(struct.pack("!4H", 2000, 2000 + number, 8, 0), (FAR[4], 0))
                if not number % 1000:
                    ordinary.append("{}:{}".format(*self.connect(self.twin, self.outside, FAR[4])[0]))

        def accounted():
            lost = sum(
                int(line["lines"]) for line in self.lines(self.net, event="lost", router_id=self.router.id)
            )
            return lost + len(self.lines(self.net, event="start", protocol="udp")), lost > flood / 2

        wait_equal((flood, True), accounted, "each line to be written or counted", PATIENT)
        logged = {
            line["translated"].partition(">")[0]
            for line in self.lines(self.net, router_id=self.other.id)
            if line["event"] == "start"
        }
        self.assertEqual(set(), set(ordinary) - logged)
        self.assertEqual([], self.lines(self.net, event="lost", router_id=self.other.id))
        self.assertIn("were lost near that time", run(self.net, "who", f"{self.router.gateway.ipv4}:9")[1])

    def test_the_agent_finds_an_open_connection_also_without_its_log_and_bounds_its_answer(self):
        def who(address, port):
            agent = AgentApi(Broker(self.cloud), self.net.name, DIAGNOSIS_TOPIC)
            answer = agent.ask("who", address=address, port=port, at=time.time(), slack=2, wait=60)
            rows = answer["connections"]
            return [(c["fixed_address"], c["direction"], c["end"]) for c in rows], " ".join(answer["gaps"])

        (gateway, port), _, _ = self.connect(self.plain, self.outside, FAR[4])
        _, (_, served), _ = self.connect(self.outside, self.public, self.floating)
        wait_for(lambda: self.lines(self.net, event="start")[1:], "the lines", PATIENT)
        outbound = [(self.plain.ipv4, "outbound", None)]
        self.assertEqual((outbound, ""), who(gateway, port))

        self.net.configure({"agent": {"extensions": ""}})
        operate(self, self.net)
        no_log = "it keeps no NAT log: add snat_log to [agent] extensions"
        self.assertEqual((outbound, no_log), who(gateway, port))
        self.assertEqual(([(self.public.ipv4, "inbound", None)], no_log), who(self.floating, served))
        with self.plain.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            for far_port in range(7000, 7300):
                sender.sendto(b"", (FAR[4], far_port))
        found, gaps = who(gateway, None)
        self.assertEqual((200, True), (len(found), "more open connections than were read" in gaps))

    def test_what_is_not_translated_is_not_logged(self):
        self.assertTrue(
            probes.ping(self.plain, "10.1.1.1", PATIENT) and probes.ping(self.plain, FAR[4], PATIENT)
        )
        (line,) = wait_for(lambda: self.lines(self.net, event="start"), "a line", PATIENT)
        self.assertRegex(
            f"{line['protocol']} {line['original']}", rf"icmp {self.plain.ipv4}:[1-9]\d*>{FAR[4]}:"
        )

    def test_the_file_is_not_for_all_to_read_and_is_written_again_after_its_disk_was_full(self):
        def is_logged():
            return (
                probes.ping(self.plain, FAR[4], PATIENT)
                and path.exists()
                and "event=start" in path.read_text()
            )

        self.assertEqual(0o640, self.path(self.net).stat().st_mode & 0o777)
        (disk := self.cloud.directory / "disk").mkdir()
        self.net.run("mount", "-t", "tmpfs", "-o", "size=4k", "small", disk)
        self.addCleanup(self.net.run, "umount", "--lazy", disk)
        path = Path(f"/proc/{self.net.tid}/root{disk}/nat.log")
        path.write_bytes(bytes(4096))
        path.chmod(0o644)
        self.net.configure({"network_log": {"local_output_log_base": disk / path.name}})
        operate(self, self.net)
        wait_for(
            lambda: not is_logged() and self.net.feature("nat_log").log.lost, "a line to be lost", PATIENT
        )
        self.assertEqual(0o640, path.stat().st_mode & 0o777)
        path.unlink()
        wait_for(is_logged, "the log to resume", PATIENT)

    def test_where_without_the_server_and_a_name_that_is_an_address(self):
        self.other.name = self.floating
        self.cloud.notify(self.other)
        self.assertIn(
            "fits 2 routers", str(self.assertRaises(L3AgentError, run, self.net, "show", self.floating))
        )

        def refuse(name, arguments):
            raise ServerError("it is away")

        self.neutron.before_call = refuse
        answer = ask(self.net, "where", self.plain.ipv4)
        self.assertEqual({self.router.id, self.other.id}, {match["router_id"] for match in answer["matches"]})
        self.assertIn("it is away", answer["notes"][0])


class HaTest(EachKind, NatLogTestCase):
    ha = True


class DistributedTest(EachKind, NatLogTestCase):
    distributed = True
