"""`l3agent who` on files as logrotate and syslog leave them."""

import contextlib
import gzip
import io
import json
import lzma
import random
import tracemalloc
from pathlib import Path

import fixtures
import testtools

from l3agent.cli.main import main
from l3agent.features.nat_log import lines as nat_log_lines
from l3agent.features.nat_log.lines import NatEvent

NOON = 1_772_366_400
PUBLIC, PEER = "203.0.113.10:4000", "198.51.100.7:443"
PLACE = nat_log_lines.quoted(host="net1", router_id="router", netns="snat")
OWNER = PLACE + nat_log_lines.quoted(router_project_id="a, b=\n")
YEAR = 365 * 86400


def lines(fixed, start, end, public=PUBLIC):
    ends = (f"{fixed}:99", PEER), (public, PEER)
    events = (
        NatEvent(NOON + start + 0.02, False, 6, *ends),
        NatEvent(NOON + end, True, 6, *ends, NOON + start),
    )
    return [nat_log_lines.connection(event, OWNER) for event in events]


def note(event, time, place=PLACE, **fields):
    return nat_log_lines.line(event, NOON + time, place + nat_log_lines.quoted(**fields))


def of_host(event, time, host="net1"):
    return note(event, time, "", host=host)


class WhoTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = Path(self.useFixture(fixtures.TempDir()).path)
        self.log, self.config = self.directory / "nat[1].log", self.directory / "l3_agent.ini"
        self.config.write_text(
            f"[DEFAULT]\nstate_path = {self.directory}\n[network_log]\nlocal_output_log_base = {self.log}\n"
        )

    def who(self, *words):
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
            try:
                return main(["who", "--config-file", str(self.config), *words]), out.getvalue()
            except SystemExit as ending:
                return ending.code, out.getvalue()

    def found(self, seconds, endpoint=PUBLIC):
        time = nat_log_lines.timestamp(NOON + seconds)
        return json.loads(self.who(endpoint, "--json", "--slack=0", "--at", time)[1])["connections"]

    def at(self, seconds, endpoint=PUBLIC):
        return [each["fixed_address"] for each in self.found(seconds, endpoint)]

    def write(self, *texts):
        self.log.write_text("".join(f"{text}\n" for text in texts))

    def test_each_moment_has_the_one_that_held_the_port_in_whichever_files_its_lines_are(self):
        for seed in range(5):
            chance, held, time, written = random.Random(seed), [], 0, []
            for number in range(1, 20):
                start = time + chance.choice((0.001, 0.5, 30))
                time = start + chance.choice((0.01, 0.3, 100))
                held.append((f"10.0.0.{number}", (start + time) / 2))
                written += lines(f"10.0.0.{number}", start, time) + lines(
                    "10.9.9.9", start, time, f"{PUBLIC}0"
                )
            files, order = (
                [[], [], []],
                lambda text, written=written: written.index(text.split(": ")[1].strip()),
            )
            for line in written:
                chance.choice(files).append(f"Mar  1 12:00:00 net1 l3agent[7]: {line}\r\n")
            self.log.write_text("".join(sorted(files[0] + files[1][:3], key=order)))
            Path(f"{self.log}.1.gz").write_bytes(gzip.compress("".join(files[1]).encode()))
            Path(f"{self.log}-20260301.xz").write_bytes(lzma.compress("".join(files[2]).encode()))
            self.assertEqual([[fixed] for fixed, _ in held], [self.at(moment) for _, moment in held], seed)
            self.assertEqual([], self.at(time + 5))

    def test_either_line_alone_is_enough_and_a_later_start_ends_an_earlier_one(self):
        self.log.write_text(
            "\n".join([lines("10.0.0.1", 0, 10)[1], lines("10.0.0.2", 20, 30)[0], *lines("10.0.0.3", 40, 50)])
        )
        self.assertEqual(
            [["10.0.0.1"], [], ["10.0.0.2"], ["10.0.0.3"], []],
            [self.at(time) for time in (5, 15, 25, 45, 55)],
        )
        self.assertEqual(["10.0.0.1"], self.at(5, "203.0.113.10"))

    def test_times_as_reports_give_them(self):
        self.log.write_text("\n".join(lines("10.0.0.1", 0, 10)))
        for time in (
            "2026-03-01 12:00:05 UTC",
            "2026-03-01T14:00:05+02:00",
            "Sun, 01 Mar 2026 07:00:05 -0500",
            "Sun, 1 Mar 2026 14:00:05 +02",
            "Sun,  1 Mar 2026 14:00:05 GMT +0200 (EET)",
            "1 Mar 2026 12:00 -0000",
            "2026-03-01 17:30:05.25 UTC+5:30",
            "20260301T120005Z",
        ):
            self.assertEqual(0, self.who(PUBLIC, "--at", time)[0], time)
        for words, cause in (
            ((PUBLIC, "--at", "2026-03-01 12:00:05"), "has no time zone"),
            ((PUBLIC, "--at", "Sun, 1 Mar 2026 06:00:05 CST"), "CST in"),
            ((PUBLIC, "--at", "1 Mar 2026 02:00:05 PM +0200"), "PM in"),
            ((PUBLIC, "--at", "2026-03-01+02:00"), "is not a time"),
            ((PUBLIC, "--at", "noon"), "is not a time"),
            (("203.0.113.10:70000",), "is not a port"),
            (("2001:db8::1",), "IPv6 is not translated"),
            ((PUBLIC, "--log", "/nowhere"), "/nowhere does not exist"),
        ):
            status, text = self.who(*words)
            self.assertEqual((2, True), (status, cause in text), text)

    def test_damage_is_told_and_the_rest_is_read(self):
        start, end = lines("10.0.0.1", 0, 10)
        self.log.write_bytes(f"{start[:-6]}\n{end}\n".encode() + b"\xff\0\n")
        Path(f"{self.log}.1.gz").write_bytes(gzip.compress(start.encode())[:-9])
        Path(f"{self.log}.2.zst").touch()
        status, text = self.who(PUBLIC, "--at", "2026-03-01T12:00:05Z")
        self.assertEqual(0, status)
        for note in (
            "1.gz was not read to its end",
            "2.zst was not read",
            "1 damaged lines",
        ):
            self.assertIn(note, text)
        self.log.write_text(end.replace("nat_log=2", "nat_log=3"))
        self.assertIn("lines of format 3", self.who(PUBLIC)[1])

    def test_a_connection_without_an_end_is_closed_when_its_router_goes_and_doubted_after_a_gap(self):
        def verdicts(*later):
            self.write(lines("10.0.0.1", 0, 10)[0], *later)
            found = (self.found(time) for time in (50, YEAR))
            return ["none" if not each else "doubted" if each[0]["doubt"] else "proven" for each in found]

        restart = [of_host("agent_stop", 100), of_host("agent_start", 200)]
        self.assertEqual(["proven", "proven"], verdicts(of_host("agent_start", 100, "net2")))
        self.assertEqual(["proven", "none"], verdicts(note("gone", 100)))
        self.assertEqual(["proven", "proven"], verdicts(note("gone", 100).replace("snat", "qrouter")))
        self.assertEqual(["proven", "none"], verdicts(*restart))
        self.assertEqual(["proven", "doubted"], verdicts(*restart, note("kept", 200)))
        self.assertEqual(["proven", "doubted"], verdicts(note("lost", 100, lines=1)))
        self.assertEqual(["proven", "doubted"], verdicts(restart[0]))
        self.write(*reversed(lines("10.0.0.1", 0, 100)))
        self.assertIn("out of order", self.found(YEAR)[0]["doubt"])
        # It has crashed at a time that the log cannot tell.
        self.assertEqual(["doubted", "none"], verdicts(restart[1]))

    def test_the_owner_is_the_port_that_had_the_address_then(self):
        def port(time, name, created):
            fields = {
                "port_id": name,
                "port_project_id": f"{name}'s",
                "port_created_at": f"2026-03-01T{created}Z",
            }
            return note("port", time, address="10.0.0.1", **fields)

        first, second, third, fourth = (lines("10.0.0.1", start, start + 5) for start in (0, 100, 200, 1000))
        self.write(*first, port(6, "old", "11:00:00"), *second, *third, port(210, "new", "12:02:00"), *fourth)
        found = [self.found(time)[0] for time in (2, 102, 202, 1002)]
        self.assertEqual(["old's", None, "new's", None], [each["project_id"] for each in found])
        self.assertEqual(["old", None, "new", None], [each["port"] and each["port"]["id"] for each in found])
        self.assertEqual({"a, b=\n"}, {each["router_project_id"] for each in found})

    def test_a_line_of_format_1_names_the_router_and_its_project(self):
        start = (
            "2026-03-01 12:00:00 nat_log=1, event=start, time=2026-03-01T12:00:00.000Z, project_id=4f1c, "
            f"router_id=router, protocol=tcp, original=10.1.1.11:51324>{PEER}, translated={PUBLIC}>{PEER}"
        )
        self.write(start, note("gone", 100))
        (found,) = self.found(50)
        self.assertEqual(
            ("10.1.1.11", "router", "4f1c", None, None),
            tuple(
                found[key]
                for key in ("fixed_address", "router_id", "router_project_id", "project_id", "port")
            ),
        )
        self.assertEqual([], self.found(YEAR))

    def test_it_tells_where_the_log_may_lack_a_connection(self):
        def notes(*texts):
            self.write(*texts)
            return " ".join(json.loads(self.who(PUBLIC, "--json", "--at", "2026-03-01T12:00Z")[1])["notes"])

        earlier, later = (lines("10.0.0.1", start, start + 1, "203.0.113.9:1") for start in (-900, 900))
        self.assertEqual("", notes(*earlier, *later))
        self.assertEqual(
            "", notes(of_host("agent_start", -9), of_host("agent_stop", 9), of_host("agent_start", 20))
        )
        self.assertIn("no NAT line at all", notes())
        self.assertIn("reaches back only to 2026-03-01T12:15:00", notes(*later))
        self.assertIn("may not have been running", notes(*earlier, of_host("agent_stop", -9)))
        self.assertIn("may not have been running", notes(*earlier, of_host("agent_start", 9)))
        self.assertIn("3 lines of router router were lost", notes(*earlier, note("lost", 9, lines=3)))

    def test_only_our_own_lines_count(self):
        _, end = lines("10.0.0.1", 0, 10)
        for header in (
            "",
            "2026-03-01 12:00:10 ",
            "Mar  1 12:00:10 net1 neutron-l3-agent: ",
            "2026-03-01T12:00:10.123456+00:00 net1.example l3agent[7]: ",
            "Sun 2026-03-01 12:00:10 UTC net1 l3agent[7]: ",
            "<14>1 2026-03-01T12:00:10Z net1 l3agent 7 - - ",
        ):
            self.write(header + end)
            self.assertEqual(["10.0.0.1"], self.at(5), header)
        for header in (
            "Mar  1 12:00:10 net1 charon: 05[CFG] no peer config for '",
            "Mar  1 12:00:10 net1 charon[9]: ",
            "Mar  1 12:00:10 net1 charon: 05[IKE] id Mar  1 12:00:10 net1 l3agent[7]: ",
            "05[IKE] id l3agent[7]: ",
            "Mar  1 12:00:10 net1 l3agent[7]: INFO l3agent.agent Left out of qrouter: route ",
        ):
            self.write(header + end)
            self.assertEqual([], self.at(5), header)
            self.assertIn("1 lines of other programs", self.who(PUBLIC)[1])

    def test_memory_follows_the_answer(self):
        def peak(count):
            ports = (f"203.0.113.10:{1024 + number}" for number in range(count))
            self.write(
                *(line for n, public in enumerate(ports) for line in lines("10.0.0.1", n, n + 0.5, public))
            )
            tracemalloc.start()
            self.addCleanup(tracemalloc.stop)
            tracemalloc.reset_peak()
            self.assertEqual(["10.0.0.1"], self.at(count - 0.75, "203.0.113.10"))
            return tracemalloc.get_traced_memory()[1]

        few = peak(100)
        self.assertLess(peak(3000), few + 300_000)
