"""Routers that come and go leave nothing behind. `tools/soak` runs this with 2,000."""

import gc
import os
import sys
import threading
from pathlib import Path

from lab.waiting import wait_equal, wait_for
from tests.functional.support.cloud import CloudTestCase

ROUTERS = int(os.environ.get("SOAK_ROUTERS", 24))
AT_A_TIME = min(ROUTERS // 3, 20)
# Caches of a fixed size fill up over the first few hundred routers. A router's own data is 500 blocks.
SPARE_BLOCKS, SPARE_MEGABYTES = 3000, 12


class SoakTest(CloudTestCase):
    def churn(self):
        neutron = self.neutron
        for number in range(AT_A_TIME):
            network = neutron.network("10.1.1.0/24", *["2001:db8:1::/64"][: number % 3 == 0])
            kind = {"distributed": number % 2 == 1, "ha": number % 8 >= 6}
            router = neutron.router(self.external, network, hosts=[self.host], **kind)
            router.add_floating_ip(neutron.port(network, self.host))
        routers = neutron.routers
        self.cloud.notify(*routers)
        self.assertLessEqual({router.edge for router in routers}, self.host.namespaces())
        neutron.routers, neutron.ports = [], []
        self.cloud.notify(*routers)
        self.host.call(self.host.engine.flush)
        wait_equal(
            {}, lambda: dict(self.host.agent.floating_ip_reports.sender.pending), "the status reports", 60
        )
        neutron.reports.clear()
        self.log.reset_output()

    def levels(self):
        host = self.host
        return {
            "descriptors": len(os.listdir("/proc/self/fd")),
            "mounts": len(Path(f"/proc/{host.tid}/mountinfo").read_text().splitlines()),
            "files": sorted(str(path) for path in host.state_path.rglob("*") if not path.is_dir()),
            "devices": sorted(link["ifname"] for link in host.netns.show("link")),
            "daemons": host.run("pgrep", "--list-full", "--full", str(host.state_path), check=False),
            "slots": len(list(host.agent.tracker.slots())),
        }

    def memory(self):
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return sys.getallocatedblocks(), resident / 2**20, threading.active_count()

    def test_nothing_grows(self):
        self.host = self.cloud.host(DEFAULT={"enable_metadata_proxy": True})
        self.external = self.neutron.network("198.18.0.0/15")
        self.patch(self.cloud, "wire", lambda *networks: None)
        # The first namespace has the sockets for events opened.
        self.neutron.router(None, hosts=[self.host])
        self.host.start_agent()
        gone = self.neutron.routers.pop()
        self.cloud.notify(gone)
        self.host.call(self.host.engine.flush)
        start = self.levels()
        # The first round loads modules and starts thread pools.
        self.churn()
        blocks, megabytes, threads = self.memory()
        for _ in range(ROUTERS // AT_A_TIME - 1):
            self.churn()
        # Some sockets of that first namespace may have been open at the start.
        most = start.pop("descriptors")
        wait_for(lambda: self.levels()["descriptors"] <= most, "the descriptors to be closed", 30)
        wait_equal(
            start,
            lambda: {name: level for name, level in self.levels().items() if name in start},
            "the starting levels",
            30,
        )
        now = self.memory()
        print(
            f"after {ROUTERS} routers: {now[0] - blocks:+} blocks, {now[1] - megabytes:+.1f} MB",
            file=sys.stderr,
        )
        self.assertLess(now[0] - blocks, SPARE_BLOCKS)
        self.assertLess(now[1] - megabytes, SPARE_MEGABYTES)
        # The pools start their threads as they need them.
        self.assertLess(now[2] - threads, 24)
