"""A throw-away host with Open vSwitch and an L3 agent. The benchmark stands in for its L2 agent."""

import datetime
import os
import re
import resource
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from l3agent import files
from lab import config, fabric
from lab.config import Config
from lab.hosts import Agent, Host
from lab.namespaces import Netns
from lab.waiting import LabError, wait_for

TIMEOUT = 900
EXTERNAL_VLAN = 1

_METADATA_PORT = 9697
_FINISHED = {
    "l3agent": re.compile(r"^(\S+ \S+) .* Programmed (?:qrouter|snat)-([0-9a-f-]{36})", re.MULTILINE),
    "stock": re.compile(r"^(\S+ \S+) .* Finished a router update for ([0-9a-f-]{36})", re.MULTILINE),
}
_SYNCED = re.compile(r"^(\S+ \S+) .* The first sync is done", re.MULTILINE)
_NOT_THE_AGENTS = ("bash", "sh", "sleep")


def _unix_time(stamp: str) -> float:
    return datetime.datetime.fromisoformat(stamp).timestamp()


def _busy_ticks() -> int:
    user, nice, system, _, _, *interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return user + nice + system + sum(interrupts)


def wait_for_calm() -> None:
    """An agent works on after it is done, and must not do so in its rival's sample. Calm may never come."""
    for _ in range(20):
        before = _busy_ticks()
        time.sleep(0.15)
        if (_busy_ticks() - before) / os.sysconf("SC_CLK_TCK") < 0.035:
            return


def proxy_listens(namespace: Netns) -> bool:
    """With SO_REUSEADDR, only a listener makes this fail, and it stands in no listener's way."""
    with namespace.socket(socket.AF_INET, socket.SOCK_STREAM) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", _METADATA_PORT))
        except OSError:
            return True
    return False


class BenchHost(Host):
    # As in production: a failover waits for the cache to follow.
    caches_flows = True

    def __init__(
        self, directory: Path, name: str, agent: Agent, extra: Config | None = None, mode: str = ""
    ) -> None:
        for part in ("etc", "log", "run"):
            (directory / part).mkdir(parents=True, exist_ok=True)
        super().__init__(directory, name)
        self.kind: Agent = agent
        self.mode = mode or self.mode
        self.started_at = 0.0
        self._guests: list[Netns] = []
        self.build()
        self._patch("br-ex", f"tag={EXTERNAL_VLAN}")
        # Other VLANs reach the other hosts as they are.
        self._patch("br-phy", "trunks=2,3")
        config.write(self.config_file, config.host(name, "127.0.0.1"))
        self._extra = extra
        self.vary({})

    def vary(self, more: Config) -> None:
        """For the agent's next start."""
        plain: Config = {"agent": {"extensions": ""}}
        config.write(self.l3_config_file, config.l3_agent(self.mode), plain, self._extra, more)

    def _patch(self, bridge: str, options: str) -> None:
        self.vsctl(
            f"add-port br-int to-{bridge} {options} -- add-port {bridge} from-{bridge}"
            f" -- set Interface to-{bridge} type=patch options:peer=from-{bridge}"
            f" -- set Interface from-{bridge} type=patch options:peer=to-{bridge}"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """The end of its first process ends the others. Its cables vanish when the kernel has cleaned up."""
        os.kill(self.pid, signal.SIGKILL)
        for guest in self._guests:
            guest.delete()
        wait_for(
            lambda: not any(link["ifname"].startswith(self.name) for link in fabric.SWITCHES.show("link")),
            f"{self.name} to be gone",
            TIMEOUT,
        )
        fabric.OUTSIDE.ip("neighbour flush all")

    def start(self) -> None:
        self._read, self._finished, self._synced = self._log_size(), dict[str, float](), 0.0
        self.started_at = time.time()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        # l3agent must make do with the usual limit, or raise it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024 if self.kind == "l3agent" else limits[0], limits[1]))
        try:
            self.start_agent(self.kind)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    def stop(self) -> None:
        """A stock agent would first wait for its timers."""
        self.service(self.kind).kill()

    def _log_size(self) -> int:
        log = self.service(self.kind).log
        return log.stat().st_size if log.exists() else 0

    def check_log(self) -> None:
        service = self.service(self.kind)
        service.check()
        with service.log.open("rb") as log:
            log.seek(self._read)
            data = log.read()
        data = data[: data.rfind(b"\n") + 1]
        self._read += len(data)
        text = data.decode(errors="replace")
        if failure := re.search(r".* (ERROR|CRITICAL) .*", text):
            raise LabError(f"{service.name}: {failure[0][:400]} (see {service.log})")
        self._finished |= {found[2]: _unix_time(found[1]) for found in _FINISHED[self.kind].finditer(text)}
        if found := _SYNCED.search(text):
            self._synced = _unix_time(found[1])

    def wait_programmed(self, router_ids: list[str], since: float) -> float:
        """When the agent, by its log, finished the last of these routers."""

        def last() -> float:
            self.check_log()
            times = [self._finished.get(router_id, 0) for router_id in router_ids]
            # The log has whole milliseconds.
            return max(times) if min(times) >= since - 0.001 else 0

        return self._poll(last, f"{len(router_ids)} routers to be programmed")

    def has_programmed(self, router_ids: list[str], since: float) -> bool:
        self.check_log()
        return all(self._finished.get(router_id, 0) >= since for router_id in router_ids)

    def wait_synced(self, router_ids: list[str]) -> float:
        """When the agent had been through all its routers after a start."""
        if self.kind == "stock":
            return self.wait_programmed(router_ids, self.started_at)
        return self._poll(lambda: self.check_log() or self._synced, "the first sync")

    def wait_proxies(self, router_ids: list[str]) -> float:
        """When the last of these routers had a metadata proxy, or 0 if they all had already."""
        last = 0.0
        for router_id in router_ids:
            namespace = self.namespace(f"qrouter-{router_id}")
            if not proxy_listens(namespace):
                last = self._poll(lambda n=namespace: proxy_listens(n) and time.time(), "a metadata proxy")
        return last

    def _poll(self, condition: Callable[[], float], what: str) -> float:
        return wait_for(condition, f"{what} on {self.name}", TIMEOUT, step=0.02)

    def connect(self, vlans: dict[str, int]) -> None:
        """Put router ports, by device name, on VLANs."""
        present = self.ovs_ports()
        commands = []
        for device, vlan in vlans.items():
            name = device if device in present else f"tap{device[3:]}"
            if name != device:
                self.silence(name)
            commands.append(f"-- set Port {name} tag={vlan} -- clear Port {name} trunks vlan_mode")
        self.vsctl(" ".join(commands))

    def new_guest(self) -> Netns:
        self._guests.append(Netns.create(f"guest-{self.name}-{len(self._guests)}"))
        self._guests[-1].sysctl({"net/ipv6/conf/default/disable_ipv6": 1})
        return self._guests[-1]

    def boot_guest(self, vlan: int, mac: str, addresses: list[str], gateway: str) -> Netns:
        guest = self.new_guest()
        tap = f"vm{len(self._guests)}"
        guest.ip(
            f"link add eth0 address {mac} up type veth peer name {tap} netns {self.pid}",
            *(f"address add {address}/16 dev eth0" for address in addresses),
        )
        guest.run("ethtool", "-K", "eth0", "tx", "off")
        self.silence(tap)
        self.netns.ip(f"link set {tap} up")
        guest.ip(f"route add default via {gateway}")
        self.vsctl(f"add-port br-int {tap} tag={vlan}")
        return guest

    def _agent_processes(self) -> dict[Path, list[str]]:
        """The fields of /proc/PID/stat after the name, for the agent, its helpers and its daemons."""
        found = {}
        for path in self.path("/proc").glob("[0-9]*/stat"):
            try:
                head, _, tail = path.read_text().rpartition(") ")
            except OSError:
                continue
            name = head.partition("(")[2]
            if name not in _NOT_THE_AGENTS and not name.startswith("ovs"):
                found[path.parent] = tail.split()
        return found

    def megabytes(self, *, proportional: bool = False) -> float:
        """Resident memory. What processes share counts for each, unless it is `proportional`."""
        processes = self._agent_processes()
        if proportional:
            rollups = "".join(files.read(f"{path}/smaps_rollup") or "" for path in processes)
            return sum(map(int, re.findall(r"\nPss: +(\d+)", rollups))) * 1024 / 1e6
        return sum(int(fields[21]) for fields in processes.values()) * os.sysconf("SC_PAGESIZE") / 1e6

    def cpu_seconds(self) -> float:
        ticks = sum(int(field) for fields in self._agent_processes().values() for field in fields[11:15])
        return ticks / os.sysconf("SC_CLK_TCK")

    def wait_switch(self) -> float:
        """When ovs-vswitchd had taken in all ports, or 0 if it had already."""
        done, asked = self.vsctl("get Open_vSwitch . cur_cfg next_cfg").split()
        if done == asked:
            return 0
        self.vsctl(f"wait-until Open_vSwitch . cur_cfg>={asked}")
        return time.time()

    def replace_switch(self, *segments: list[str]) -> None:
        """Pause ovs-vswitchd, and join the devices of each segment by a Linux bridge.

        The userspace datapath polls every port for each packet, which takes long with thousands.
        """
        self.service("vswitchd").signal("STOP")
        for number, devices in enumerate(segments):
            self.netns.ip(f"link add bypass{number} type bridge mcast_snooping 0")
            self.silence(f"bypass{number}")
            joins = (f"link set {device} master bypass{number}" for device in devices)
            self.netns.ip(*joins, f"link set bypass{number} up")

    def switch_transactions(self) -> int:
        return int(self.vsctl("get Open_vSwitch . next_cfg"))
