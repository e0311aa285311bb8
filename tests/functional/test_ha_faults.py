"""Seeded faults in groups of two and three. After each, one member serves, and the server knows which."""

import contextlib
import os
import random
import signal

from lab.probes import ping
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.ha import HaTestCase
from tests.functional.support.operations import ask, ha_state, operate

SEEDS = int(os.environ.get("HA_FAULT_SEEDS", 1))
FIRST_SEED = int(os.environ.get("HA_FIRST_SEED", 0))
FAULTS = ("kill", "stop", "cut", "split", "restart", "drain")
# docs/high-availability.md states these, in seconds. The second is for the server's view.
TRAFFIC_BOUND, REPORT_BOUND = 10, 15


class FaultsTest(HaTestCase):
    def state(self):
        holders = [host.name for host in self.members if self.virtual_addresses(host)]
        active = [host.name for host in self.members if self.is_active(host)]
        return holders if holders == active else f"{holders} have addresses, and {active} are active"

    def settle(self, history):
        def serving():
            state = self.state()
            works = len(state) == 1 and all(ping(self.vm, far, 0.2) for far in FAR.values())
            works = works and (not self.public or ping(self.outside, self.floating.address, 0.2))
            return works and self.state() == state

        def untruths():
            state = self.state()
            told = [name for name, said in self.router.ha_states.items() if said == "active"]
            return None if state == told == [self.router.bound_to] else (state, told, self.router.bound_to)

        wait_for(serving, f"one member to serve after {history}", TRAFFIC_BOUND)
        wait_equal(None, untruths, f"the server to know after {history}", REPORT_BOUND)

    def cable(self, host, state):
        self.cloud.fabric.ip(f"link set {self.cloud.trunk(host, self.neutron.ha_network)} {state}")

    def signal(self, host, number, chance):
        pids = wait_for(lambda: all(found := self.keepalived(host)) and found, "keepalived", 20)
        for pid in chance.choice([pids[1:], pids[::-1]]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        wait_for(lambda: not {None, *pids} & set(self.keepalived(host)), "a new keepalived", TRAFFIC_BOUND)

    def kill(self, host, chance, history):
        self.signal(host, signal.SIGKILL, chance)

    def stop(self, host, chance, history):
        self.signal(host, signal.SIGSTOP, chance)

    def cut(self, host, chance, history):
        device = self.router.ha_ports[host.name].device("ha")
        # To keepalived this is a lost carrier. Unlike a veth that is down, no agent repairs it.
        self.edge(host).ip(f"link set {device} mode dormant", f"link set {device} state dormant")
        wait_for(lambda: not self.is_active(host), "the fault state", TRAFFIC_BOUND)
        self.settle(history)
        self.edge(host).ip(f"link set {device} mode default", f"link set {device} state up")

    def split(self, host, chance, history):
        self.cable(host, "down")
        wait_for(lambda: sum(map(self.is_active, self.members)) == 2, "the split", TRAFFIC_BOUND)
        if chance.random() < 0.5:
            wait_for(lambda: list(self.router.ha_states.values()).count("active") == 2, "both reports", 20)
        self.cable(host, "up")

    def restart(self, host, chance, history):
        host.stop()
        if chance.random() < 0.5:
            for pid in filter(None, self.keepalived(host)[::-1]):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        operate(self, host)

    def drain(self, host, chance, history):
        self.assertEqual("drained", ask(host, "drain")["routers"][0]["result"], history)
        self.settle(history)
        self.assertEqual("drained", ha_state(host))
        self.assertEqual("rejoined", ask(host, "drain", "--undo")["routers"][0]["result"], history)

    def suffer(self, members):
        self.build(members=members)
        for host in self.members:
            operate(self, host)
        self.settle("the start")
        for seed in range(FIRST_SEED, FIRST_SEED + SEEDS):
            chance, history = random.Random(f"{members} {seed}"), [f"seed {seed}"]
            for fault in chance.sample(FAULTS, len(FAULTS)):
                active = [host for host in self.members if self.is_active(host)]
                host = chance.choice(active * members + self.members)
                history.append(f"{fault} {host.name}")
                getattr(self, fault)(host, chance, history)
                self.settle(history)

    def test_two_members(self):
        self.suffer(2)

    def test_three_members_of_a_dvr_router(self):
        self.distributed = True
        self.suffer(3)
