"""An operator's life, by the pages of docs/guide: each command runs as written, and prints what they show.

The lab's log directory gets the whole output, as guide.txt.
"""

import contextlib
import datetime
import re
import socket
import subprocess

from lab import probes
from lab.fabric import OUTSIDE_IPV4
from lab.traffic import Pinger
from lab.waiting import DEADLINE, LabError, wait_for
from tests.fullstack import base
from tests.fullstack.guide_support import pages
from tests.fullstack.guide_support.cloud import EXTENSIONS, Cloud, shell
from tests.fullstack.maintenance import cut_between

# These change nothing, so they are repeated until the cloud has caught up with the page.
LOOKS = re.compile(r"l3agent (status|check|show|where|who|top|bindings --(audit|hosts)|drain .*--dry-run)")
PATIENCE = 100


class GuideTest(base.LabTestCase):
    def setUp(self):
        super().setUp()
        self.cloud, self.wrong = Cloud(self.lab), []
        self.to_run = {page.stem: pages.steps(page.stem) for page in pages.GUIDE.glob("*.md")}

    def start(self, host, command):
        machine = self.lab.control if host == "control" else self.lab.host(host)
        # That script only installs the package first.
        line = command.replace("tools/demo", "l3agent demo")
        return subprocess.Popen(
            shell(machine, line), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        )

    def finish(self, step, process, printed=""):
        """Return what is wrong with a step. Only l3agent gives answers by its exit status."""
        printed += process.stdout.read()
        status = process.wait()
        with (self.lab.directory / "log/guide.txt").open("a") as transcript:
            transcript.write(f"root@{step.host}# {step.command}\n{printed}[{status}]\n")
        is_answer = status in (1, 3) and re.fullmatch(r"l3agent [^|]*", step.command)
        wrong = pages.differences(step.output, printed)
        return wrong + [f"exit status {status}"] * bool(status and not is_answer)

    def run_step(self, step):
        wrong = []

        def agrees():
            wrong[:] = self.finish(step, self.start(step.host, step.command))
            return not wrong or not LOOKS.match(step.command)

        with contextlib.suppress(LabError):
            wait_for(agrees, step.command, PATIENCE, step=2)
        self.wrong += [step.command, *wrong] if wrong else []

    def take(self, page, until=None):
        """A page's next steps, up to a heading."""
        steps = self.to_run[page]
        count = [step.heading for step in steps].index(until) if until else len(steps)
        self.to_run[page] = steps[count:]
        return steps[:count]

    def follow(self, page, until=None):
        for step in self.take(page, until):
            self.run_step(step)

    @contextlib.contextmanager
    def no_packet_lost(self):
        self.cloud.wait_working()
        with contextlib.ExitStack() as stack:
            pingers = {
                key: stack.enter_context(Pinger(vm, OUTSIDE_IPV4, 0.1))
                for key, vm in self.cloud.vms.items()
                if key[0] != "shop"
            }
            yield
        self.wrong += [f"{key} lost {pinger.gaps()}" for key, pinger in pingers.items() if pinger.lost]

    def switch(self):
        with self.no_packet_lost():
            for host in ("cmp1", "net2"):
                for step in pages.steps("switch"):
                    if step.host == "net1":
                        # What they print differs from the page, so only their status counts.
                        elsewhere = step._replace(host=host, output="...\n")
                        self.wrong += self.finish(elsewhere, self.start(host, step.command))
            self.follow("switch")

    def replace_a_dead_node(self):
        self.lab.host("net2").discard()
        wait_for(lambda: not self.api.agent("net2")["alive"], "Neutron to call the agent down")
        self.follow("dead-node", until="Add the new host")
        self.cloud.wait_working()
        self.cloud.add_host("net3")
        self.follow("install")
        self.follow("dead-node")
        self.cloud.wait_standbys()

    def answer_tickets(self):
        cloud = self.cloud
        vm = cloud.vms["shop", 1]
        with probes.listener(vm, vm.ipv4, 443), probes.listener(vm, vm.ipv4, 22):
            self.follow("ticket", until="Read the cause")
            with cut_between("net1", "cmp1"):
                self.follow("ticket", until="A firewall blocks a port")
            cloud.wait_working()
            self.follow("ticket", until="A VPN does not work")
        connections = cloud.add_vpn({"mail": "one key", "shop": "another key"})
        self.follow("ticket", until="A change has not taken effect")
        for connection in connections:
            self.api.delete("vpn/ipsec-site-connections", connection["id"])
        self.follow("ticket")

    def use_extensions(self, extensions):
        for host, unit in (("net1", "neutron-l3-agent"), ("cmp1", "neutron-l3-agent"), ("net3", "l3agent")):
            self.cloud.configure(host, extensions)
            self.cloud.systemctl(host, f"restart {unit}")

    def answer_an_abuse_report(self):
        self.use_extensions(f"{EXTENSIONS},snat_log")
        vm = self.cloud.vms["web", 2]
        with probes.listener(self.lab.outside, OUTSIDE_IPV4, 25) as server, contextlib.ExitStack() as stack:
            client = stack.enter_context(vm.socket(socket.AF_INET, socket.SOCK_STREAM))
            client.settimeout(DEADLINE)
            client.bind(("", 51324))
            client.connect((OUTSIDE_IPV4, 25))
            accepted, (_, port) = server.accept()
            stack.enter_context(accepted)
            now = datetime.datetime.now(datetime.UTC).strftime("%FT%TZ")
            for step in self.take("abuse", until="Find a noisy VM"):
                # The report names this run's port and time.
                command, output = (text.replace(":41822", f":{port}") for text in (step.command, step.output))
                self.run_step(step._replace(command=re.sub(r"(?<=--at )\S+", now, command), output=output))
        with vm.socket(socket.AF_INET, socket.SOCK_DGRAM) as noisy:
            for port in range(7000, 7500):
                noisy.sendto(b"?", (OUTSIDE_IPV4, port))
        self.follow("abuse")
        self.use_extensions(EXTENSIONS)

    def hand_back(self):
        self.follow("hand-back", until="Hand back")
        with self.no_packet_lost():
            *before, waiting, second_shell = self.take("hand-back")
            for step in before:
                self.run_step(step)
            process, printed = self.start(waiting.host, waiting.command), ""
            while (line := process.stdout.readline()) and "start the stock agent" not in line:
                printed += line
            self.run_step(second_shell)
            self.wrong += self.finish(waiting, process, printed + line)

    def test_an_operators_life(self):
        self.addOnException(lambda _: print("\n".join(self.wrong)))
        self.cloud.build()
        self.follow("try")
        self.switch()
        self.follow("maintenance")
        self.cloud.wait_standbys()
        self.replace_a_dead_node()
        self.answer_tickets()
        self.answer_an_abuse_report()
        with self.no_packet_lost():
            self.follow("upgrade")
        self.hand_back()
        self.cloud.wait_working()
        self.assertEqual([], self.wrong)
        self.assertEqual({}, {page: steps for page, steps in self.to_run.items() if steps})
