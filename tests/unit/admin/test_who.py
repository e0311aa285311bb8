"""`l3agent who` on files as logrotate and syslog leave them."""

import contextlib
import gzip
import io
import json
import lzma
import random
from pathlib import Path

import fixtures
import testtools

from l3agent.cli.main import main
from l3agent.state import nat_log_lines
from l3agent.state.nat_log import NatEvent

NOON = 1_772_366_400
PUBLIC, PEER = "203.0.113.10:4000", "198.51.100.7:443"
OWNER = nat_log_lines.owner("a, b=\n", "router")


def lines(fixed, start, end, public=PUBLIC):
    ends = (f"{fixed}:99", PEER), (public, PEER)
    events = (
        NatEvent(NOON + start + 0.02, False, 6, *ends),
        NatEvent(NOON + end, True, 6, *ends, NOON + start),
    )
    return [nat_log_lines.line(event, OWNER) for event in events]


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

    def at(self, seconds, endpoint=PUBLIC):
        answer = json.loads(
            self.who(endpoint, "--json", "--slack=0", "--at", nat_log_lines.timestamp(NOON + seconds))[1]
        )
        return [each["fixed_address"] for each in answer["connections"]]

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
            files = [[], [], []]
            for line in written:
                chance.choice(files).append(f"Mar  1 12:00:00 net1 l3agent[7]: {line}\r\n")
            self.log.write_text("".join(files[0] + files[1][:3]))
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
        ):
            self.assertEqual(0, self.who(PUBLIC, "--at", time)[0], time)
        for words, cause in (
            ((PUBLIC, "--at", "2026-03-01 12:00:05"), "has no time zone"),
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
            "no agent is running",
        ):
            self.assertIn(note, text)
        self.log.write_text(end.replace("nat_log=1", "nat_log=2"))
        self.assertIn("lines of format 2", self.who(PUBLIC)[1])
