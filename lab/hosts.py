"""Network and compute hosts: Open vSwitch, with the stock OVS agent and an L3 agent, or with OVN."""

import re
from pathlib import Path
from typing import Literal

from lab import config, debian13, fabric
from lab.config import Config
from lab.namespaces import FAVOURED, Machine, Netns, Word
from lab.release import L3AGENT_VENV, NEUTRON_VENV, search_path
from lab.waiting import LabError, wait_for

Agent = Literal["l3agent", "stock"]

# The last byte of each host's addresses, and its agent_mode.
HOSTS = {
    "net1": (11, "dvr_snat"),
    "net2": (12, "dvr_snat"),
    "net3": (13, "legacy"),
    "cmp1": (21, "dvr"),
    "cmp2": (22, "dvr"),
    "cmp3": (23, "dvr_no_external"),
}

_STOCK_PROGRESS = re.compile(r"(Starting|Finished)(?: a)? router (?:update|delete) for ([0-9a-f-]{36})")
_COMMANDS: dict[Agent, list[Word]] = {
    "l3agent": [L3AGENT_VENV / "bin/l3agent", "run"],
    "stock": [NEUTRON_VENV / "bin/neutron-l3-agent"],
}
_ENVIRONMENT = search_path(L3AGENT_VENV)
_STOCK_ENVIRONMENT = search_path(NEUTRON_VENV)


class Host(Machine):
    # With its cache, the userspace datapath can drop tunnelled packets whenever any port comes or goes.
    caches_flows = False
    _switch_root = Path("/")

    def __init__(self, directory: Path, name: str) -> None:
        if name not in HOSTS:
            raise LabError(f"no host is called {name}: choose from {', '.join(HOSTS)}")
        super().__init__(directory, name)
        self._octet, self.mode = HOSTS[name]
        self.tunnel_address = f"10.251.0.{self._octet}"
        self.config_file = directory / "etc" / f"{name}.conf"
        self.l3_config_file = directory / "etc" / f"{name}-l3.conf"
        self.ovs_agent = self.service("ovs-agent")

    @property
    def config_flags(self) -> list[Word]:
        """The flags that give an L3 agent, or any l3agent subcommand, this host's configuration."""
        return ["--config-file", self.config_file, "--config-file", self.l3_config_file]

    def build(self) -> None:
        self.boot()
        for network in fabric.NETWORKS:
            fabric.wire(self.name, self.netns, network)
        self.netns.sysctl({"net/ipv4/ip_forward": 0})
        self.netns.ip(f"address add 10.250.0.{self._octet}/24 dev mgmt")
        self.silence("und")
        self.silence("ext")
        self._start_switch()
        self.netns.ip(f"address add {self.tunnel_address}/24 dev br-phy", "link set br-phy up")

    def discard(self) -> None:
        """End it with all that runs on it, so that another can be built under its name."""
        self.shut_down()
        for file in (self.directory / "run").glob(f"{self.name}-*"):
            file.unlink()
        fabric.unwire(self.name)

    def silence(self, device: str) -> None:
        """Userspace Open vSwitch only copies a device's frames, so the host's stack must ignore them."""
        self.netns.sysctl(
            {
                f"net/ipv6/conf/{device}/disable_ipv6": 1,
                f"net/ipv4/conf/{device}/arp_ignore": 8,
                f"net/ipv4/conf/{device}/rp_filter": 1,
            }
        )

    def _switch_program(self, name: str) -> list[Word]:
        return [name]

    def _start_switch(self) -> None:
        database = "/run/openvswitch/conf.db"
        schema = self._switch_root / "usr/share/openvswitch/vswitch.ovsschema"
        self.run(*self._switch_program("ovsdb-tool"), "create", database, schema)
        remotes = ["--remote=punix:/run/openvswitch/db.sock", "--remote=ptcp:6640:127.0.0.1"]
        ovsdb = self.service("ovsdb")
        ovsdb.start(
            [*self._switch_program("ovsdb-server"), database, "--pidfile", "-vconsole:warn", *remotes]
        )
        wait_for(lambda: ovsdb.check() and self.listens(6640), f"OVSDB on {self.name}")
        self.vsctl("--no-wait init -- set Open_vSwitch . other_config:n-revalidator-threads=1")
        if not self.caches_flows:
            self.vsctl("--no-wait set Open_vSwitch . other_config:flow-limit=0")
        vswitchd = self._switch_program("ovs-vswitchd")
        self.service("vswitchd").start([*FAVOURED, *vswitchd, "--pidfile", "-vconsole:warn"])
        for bridge in ("br-phy", "br-ex", "br-int"):
            self.vsctl(f"add-br {bridge} -- set Bridge {bridge} datapath_type=netdev")
        self.vsctl("add-port br-phy und -- add-port br-ex ext")

    def vsctl(self, arguments: str) -> str:
        return self.run("ovs-vsctl", "--timeout=120", *arguments.split())

    def start_ovs_agent(self, extra: Config | None = None) -> None:
        config.write(self.config_file, config.host(self.name, self.tunnel_address), extra)
        self.resume_ovs_agent()

    def resume_ovs_agent(self) -> None:
        """Start it with the configuration that it had."""
        command: list[Word] = [
            NEUTRON_VENV / "bin/python",
            "-P",
            Path(__file__).with_name("serve_ovs_agent.py"),
            "--config-file",
            self.config_file,
            "--config-file",
            config.write(self.config_file.with_name("openvswitch_agent.ini"), config.OVS_AGENT),
        ]
        self.ovs_agent.start(command, _STOCK_ENVIRONMENT)

    def ovs_agent_round(self) -> str:
        """Its latest report on a round of its loop, which starts with the round's number."""
        return self.ovs_agent.output(last=65536).rpartition("rpc_loop - iteration:")[2].partition("\n")[0]

    def ovs_agent_rests(self) -> bool:
        """Whether it is between two rounds of its loop, of which the last found no change."""
        if not self.ovs_agent.running:
            return True
        last = self.ovs_agent_round()
        return "completed" in last and "{'added': 0, 'updated': 0, 'removed': 0}" in last

    def freeze_resting_ovs_agent(self) -> None:
        def frozen() -> bool:
            self.ovs_agent.signal("STOP")
            if not (resting := self.ovs_agent_rests()):
                self.ovs_agent.signal("CONT")
            return resting

        wait_for(lambda: self.ovs_agent_rests() and frozen(), f"the OVS agent of {self.name} to rest")

    @property
    def agent(self) -> Agent | None:
        """The L3 agent that runs now."""
        return next((agent for agent in _COMMANDS if self.service(agent).running), None)

    def configure_agent(self, extra: Config | None = None) -> bool:
        """Choose the L3 configuration of the next start, and return whether that is a change."""
        before = self.l3_config_file.read_text() if self.l3_config_file.exists() else ""
        return config.write(self.l3_config_file, config.l3_agent(self.mode), extra).read_text() != before

    def start_agent(self, agent: Agent) -> None:
        environment = _STOCK_ENVIRONMENT if agent == "stock" else _ENVIRONMENT
        self.service(agent).start([*_COMMANDS[agent], *self.config_flags], environment)

    def stop_agent(self, signal: str = "TERM") -> None:
        if agent := self.agent:
            self.service(agent).stop(signal)

    def use_agent(self, agent: Agent) -> None:
        """Switch by the documented procedures: a takeover one way, a hand-back the other."""
        previous = self.agent
        if previous == agent:
            return
        self.stop_agent()
        if previous == "l3agent":
            self.hand_back()
        else:
            self.start_agent(agent)

    def stock_progress(self) -> list[tuple[str, str]]:
        """Each start and end of a router's update that the stock agent has logged, with the router's id."""
        return _STOCK_PROGRESS.findall(self.service("stock").output())

    def wait_ready(self) -> None:
        """Wait until the L3 agent has synchronised and built all its routers."""
        agent = self.agent or "l3agent"
        service = self.service(agent)

        def ready() -> bool:
            if agent == "l3agent":
                return "The first sync is done" in service.output()
            # An update that fails logs no end, and is started again.
            latest = {router: word for word, router in self.stock_progress()}
            return set(latest.values()) == {"Finished"} if latest else not self.namespaces()

        wait_for(lambda: service.check() and ready(), f"the L3 agent of {self.name} to be ready")

    def hand_back(self) -> None:
        """Start the stock agent where l3agent has been stopped."""
        handback = self.service("handback")
        handback.start([L3AGENT_VENV / "bin/l3agent", "handback", *self.config_flags], _ENVIRONMENT)
        wait_for(
            lambda: not handback.running or "start the stock agent" in handback.output(),
            f"l3agent handback to release the daemons of {self.name}",
        )
        if not handback.status:
            self.start_agent("stock")
        if handback.wait(timeout=600):
            handback.check()

    def l3agent_command(self, subcommand: str, *arguments: Word) -> list[Word]:
        """An l3agent subcommand with this host's configuration."""
        command = [L3AGENT_VENV / "bin/l3agent", subcommand, *self.config_flags, *arguments]
        return ["env", f"PATH={_ENVIRONMENT['PATH']}", *command]

    def l3agent(self, subcommand: str, *arguments: Word, check: bool = True) -> str:
        return self.run(*self.l3agent_command(subcommand, *arguments), check=check)

    def namespaces(self) -> set[str]:
        return {path.name for path in self.path("/run/netns").iterdir()}

    def namespace(self, name: str) -> Netns:
        return Netns(self.path(f"/run/netns/{name}"))

    def ovs_ports(self) -> set[str]:
        return set(self.vsctl("list-ports br-int").split())


class Debian13Host(Host):
    """A host with Debian 13's Open vSwitch, which is recent enough for ML2/OVN. Its flow cache is on."""

    caches_flows = True
    _switch_root = debian13.ROOT

    def _switch_program(self, name: str) -> list[Word]:
        return debian13.program(name)

    def start_ovn_controller(self) -> None:
        """Make it a chassis. One that would have centralized routers is a gateway."""
        settings = {
            "system-id": self.name,
            "hostname": self.name,
            "ovn-remote": f"tcp:{config.CONTROL_ADDRESS}:{config.OVN_SOUTHBOUND_PORT}",
            "ovn-encap-type": "geneve",
            "ovn-encap-ip": self.tunnel_address,
            "ovn-bridge-datapath-type": "netdev",
            "ovn-bridge-mappings": "public:br-ex",
        }
        ids = " ".join(f'external_ids:{key}="{value}"' for key, value in settings.items())
        self.vsctl(f"set Open_vSwitch . {ids} -- set-fail-mode br-int secure")
        self.offer_as_gateway(self.mode in ("dvr_snat", "legacy"))
        self.path("/run/ovn").mkdir(exist_ok=True)
        self.service("ovn-controller").start([*debian13.program("ovn-controller"), "--pidfile"])

    def offer_as_gateway(self, offered: bool) -> None:
        options = "enable-chassis-as-gw" if offered else ""
        self.vsctl(f'set Open_vSwitch . external_ids:ovn-cms-options="{options}"')

    def bfd_states(self) -> list[str]:
        """Of the tunnels that OVN watches."""
        return re.findall(r"\bstate=(\w+)", self.vsctl("--bare --columns=bfd_status list Interface"))
