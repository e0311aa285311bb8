"""A whole cloud for each contender, on the same three hosts. All that differs between them is here."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Literal

from lab import config
from lab.api import Resource
from lab.config import Config
from lab.hosts import Agent, Debian13Host, Host
from lab.namespaces import Netns
from lab.vms import Vm
from lab.waiting import BUSY_SERVER_DEADLINE, wait_equal, wait_for
from tools.benchmark.bench import Bench

Contender = Agent | Literal["ovn"]
CONTENDERS: tuple[Contender, ...] = ("l3agent", "ovn", "stock")
NETWORK_HOSTS, COMPUTE_HOST = ("net1", "net2"), "cmp1"

_PLUGINS = {"l3agent": "l3agent-router", "ovn": config.OVN_PLUGIN, "stock": "router"}
_NO_EXTENSIONS: Config = {"agent": {"extensions": ""}}
# By the start of a process's command line. What is left does the routing.
_PARTS = {
    "lab": re.compile(r"(ba)?sh |sleep "),
    "switch": re.compile(r".*/(ovs-vswitchd|ovsdb-server) "),
    "ovs_agent": re.compile(r".*(serve_ovs_agent|openvswitch_agent\.ini)"),
    "daemons": re.compile(r"\S*(keepalived|conntrackd|haproxy|radvd) "),
}


class Cloud:
    def __init__(self, bench: Bench) -> None:
        self.lab, self.api = bench.lab, bench.lab.api
        self._vms: list[Vm] = []

    def boot_vm(self, name: str, network: Resource) -> Vm:
        self._vms.append(vm := self.lab.vm(name, network, COMPUTE_HOST))
        return vm

    def end(self) -> None:
        for host in self.lab.hosts:
            host.discard()
        for vm in self._vms:
            Netns.delete(vm)
        self.lab.server.stop()
        self.lab.server.ovn.stop()
        self.lab.outside.ip("neighbour flush all")

    def start_hosts(self) -> None:
        raise NotImplementedError

    def without(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Routers that are made meanwhile get active on the other network host, and stand by on this one."""
        raise NotImplementedError

    def wait_redundant(self, routers: list[Resource]) -> None:
        """Wait until the control plane rests, and either network host could serve these routers."""
        raise NotImplementedError

    def megabytes(self, name: str) -> dict[str, float]:
        """The proportional set size of a host's processes, by what they are for."""
        kibibytes = Counter[str]()
        for process in self.lab.host(name).path("/proc").glob("[0-9]*"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                line = (process / "cmdline").read_text().replace("\0", " ")
                part = next((part for part, pattern in _PARTS.items() if pattern.match(line)), "router")
                sizes = re.findall(r"\nPss: +(\d+)", (process / "smaps_rollup").read_text())
                kibibytes[part] += sum(map(int, sizes))
        return {part: size * 1024 / 1e6 for part, size in kibibytes.items() if part != "lab"}


class _Agents(Cloud):
    """ML2/OVS, with an L3 agent on each network host."""

    def __init__(self, bench: Bench, agent: Agent) -> None:
        super().__init__(bench)
        self._agent: Agent = agent

    def start_hosts(self) -> None:
        self.lab.use_hosts([*NETWORK_HOSTS, COMPUTE_HOST], None)
        self.lab.use_hosts(NETWORK_HOSTS, self._agent, _NO_EXTENSIONS)

    @contextlib.contextmanager
    def without(self, name: str) -> Iterator[None]:
        host = self.lab.host(name)
        host.service(self._agent).kill()
        yield
        self.lab.restart_agent(host, self._agent)

    def _without_keepalived(self, host: Host, routers: list[Resource]) -> list[str]:
        host.service(self._agent).check()
        lines = host.run("pgrep", "--list-full", "--exact", "keepalived", check=False)
        return [router["name"] for router in routers if router["id"] not in lines]

    def wait_redundant(self, routers: list[Resource]) -> None:
        for host in map(self.lab.host, NETWORK_HOSTS):
            lacking = partial(self._without_keepalived, host, routers)
            wait_equal(
                list[str](), lacking, f"every router's keepalived on {host.name}", BUSY_SERVER_DEADLINE
            )
            host.wait_ready()
        self.lab.wait_settled()


class _Ovn(Cloud):
    def start_hosts(self) -> None:
        self._hosts = {name: self.lab.use_chassis(name) for name in (*NETWORK_HOSTS, COMPUTE_HOST)}

    @contextlib.contextmanager
    def without(self, name: str) -> Iterator[None]:
        self._hosts[name].offer_as_gateway(False)
        wait_equal(None, lambda: self.api.agent(name, "OVN Controller Gateway agent"), f"{name} to step back")
        yield
        self._hosts[name].offer_as_gateway(True)

    def wait_redundant(self, routers: list[Resource]) -> None:
        for router in routers:
            both = dict.fromkeys(NETWORK_HOSTS)
            wait_equal(both, partial(self.api.hosting, router), f"the gateways of {router['name']}")
        self.lab.server.ovn.nbctl("--wait=hv", "sync")
        wait_for(lambda: all(host.bfd_states() == ["up", "up"] for host in self._hosts.values()), "BFD")


@contextlib.contextmanager
def cloud(bench: Bench, contender: Contender) -> Iterator[Cloud]:
    """A new server and new hosts, with nothing but routing turned on."""
    lab, plugin = bench.lab, _PLUGINS[contender]
    lab.host_type = Debian13Host
    settings: Config = {
        "DEFAULT": {"service_plugins": plugin, "executor_thread_pool_size": 64},
        "ml2": {"extension_drivers": "port_security"},
    }
    new = _Ovn(bench) if contender == "ovn" else _Agents(bench, contender)
    try:
        bench.start_server(plugin, settings)
        new.start_hosts()
        yield new
    finally:
        new.end()
