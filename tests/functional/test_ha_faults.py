"""Seeded faults in groups of two and three. After each, one member serves, and the server knows which."""

import contextlib
import os
import random
import signal
import socket
import time

from pyroute2.netlink import rtnl

from lab.probes import ping
from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import FAR
from tests.functional.support.ha import FAST, HaTestCase
from tests.functional.support.hosts import holding_up
from tests.functional.support.operations import ask, ha_state, operate
from tests.tiers import release

SEEDS = int(os.environ.get("HA_FAULT_SEEDS", 1))
FIRST_SEED = int(os.environ.get("HA_FIRST_SEED", 0))
# The first need an agent on the host.
AGENTS_FAULTS, OTHER_FAULTS = (
    ("kill", "stop", "restart", "drain"),
    ("cut", "split", "stall", "lose", "unplug"),
)
# docs/design/high-availability.md states these, in seconds. The second is for the server's view.
TRAFFIC_BOUND, REPORT_BOUND = 10, 15


class Promotions:
    """Counts how often one member has become active."""

    def __init__(self, test, host):
        self._address = bytes([169, 254, 0, test.router.vr_id])
        self._events = test.cloud.exit_stack.enter_context(
            test.edge(host).socket(socket.AF_NETLINK, socket.SOCK_RAW)
        )
        self._events.bind((0, rtnl.RTMGRP_IPV4_IFADDR))
        self._is_active = test.is_active(host)

    def since_last_asked(self):
        count = 0
        with contextlib.suppress(BlockingIOError):
            while event := self._events.recv(4096, socket.MSG_DONTWAIT):
                if self._address in event[24:]:
                    was_active, self._is_active = self._is_active, event[4] == rtnl.RTM_NEWADDR
                    count += self._is_active and not was_active
        return count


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
        if not self.stock:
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
        if chance.random() < 0.5 and not self.stock:
            wait_for(lambda: list(self.router.ha_states.values()).count("active") == 2, "both reports", 20)
        self.cable(host, "up")

    def stall(self, host, chance, history):
        """All of the host stands still, as in a pause of its hypervisor. The fault is its length."""
        pids = wait_for(lambda: all(found := self.keepalived(host)) and found, "keepalived", 20)
        with holding_up(host.engine.loop) if host.engine else contextlib.nullcontext():
            self.silence(host)
            os.kill(pids[1], signal.SIGSTOP)
            time.sleep(chance.uniform(0.2, 2.5))
            os.kill(pids[1], signal.SIGCONT)
            self.restore(host)

    def lose(self, host, chance, history):
        self.silence(host)
        others = [member for member in self.members if member is not host]
        wait_for(lambda: any(map(self.is_active, others)), f"a successor after {history}", TRAFFIC_BOUND)
        time.sleep(chance.uniform(0, 3))
        self.restore(host)

    def unplug(self, host, chance, history):
        network = chance.choice([self.neutron.ha_network, self.red, self.external])
        history[-1] += f" from {network.subnets[0].cidr}"
        self.silence(host, network)
        time.sleep(chance.uniform(0.2, 4 * self.interval))
        self.restore(host, network)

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

    def suffer(self, members, timers=FAST, stock=()):
        self.build(members=members, timers=timers)
        self.interval, self.stock = 0.2 if timers else 2, [self.members[index] for index in stock]
        for host in self.members:
            self.imitate_stock(host) if host in self.stock else operate(self, host)
        self.settle("the start")
        counters = {host.name: Promotions(self, host) for host in self.members}

        def promotions():
            return {
                name: count for name, counter in counters.items() if (count := counter.since_last_asked())
            }

        for seed in range(FIRST_SEED, FIRST_SEED + SEEDS):
            chance, history = random.Random(f"{members} {stock} {seed}"), [f"seed {seed}"]
            for fault in chance.sample(faults := AGENTS_FAULTS + OTHER_FAULTS, len(faults)):
                active = [host for host in self.members if self.is_active(host)]
                hosts = active * members + self.members
                host = chance.choice([one for one in hosts if fault in OTHER_FAULTS or one not in self.stock])
                history.append(f"{fault} {host.name}")
                getattr(self, fault)(host, chance, history)
                self.settle(history)
                # A stock member steps down unheard, so a split may be over only at the next advert.
                self.wait_for_adverts(1)
                self.assertLessEqual(max(promotions().values(), default=0), 1, history)
                self.wait_for_adverts(4)
                self.assertEqual({}, promotions(), history)
                self.settle(history)

    def test_two_members(self):
        self.suffer(2)

    def test_three_members_of_a_dvr_router(self):
        self.distributed = True
        self.suffer(3)

    @release
    def test_three_members_with_default_timers(self):
        self.suffer(3, timers={})

    @release
    def test_a_mixed_group_with_default_timers(self):
        self.suffer(3, timers={}, stock=(0,))

    @release
    def test_ours_between_two_stock_members(self):
        self.suffer(3, timers={}, stock=(0, 2))
