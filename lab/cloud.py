"""The lab as a whole."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab import config, fabric
from lab.api import L3_AGENT, OVS_AGENT, Api, Resource
from lab.config import Config
from lab.control import Broker, Database, Server
from lab.hosts import HOSTS, Agent, Debian13Host, Host
from lab.keystone import ADMINISTRATOR, Keystone
from lab.namespaces import Machine
from lab.release import NEUTRON_VENV
from lab.vms import MTU, Vm
from lab.waiting import BUSY_SERVER_DEADLINE, LabError, wait_for

# Set for commands that run inside a standing lab.
DIRECTORY_VARIABLE = "L3AGENT_LAB"


class Lab:
    """A handle on the lab whose files are in `directory`. It ends with the namespaces of tools/isolate."""

    def __init__(self, directory: Path) -> None:
        if not os.environ.get("L3AGENT_ISOLATED"):
            raise LabError("the lab changes interfaces and mounts: run this through tools/isolate")
        self.directory = directory.resolve()
        self.control = Machine(self.directory, "control")
        self.database = Database(self.control)
        self.broker = Broker(self.control)
        self.keystone = Keystone(self.control, self.database.sql)
        self.server = Server(self.control, self.database, self.broker, self.keystone, self._ovs_agents_frozen)
        self.api = Api(self.keystone.headers)
        self.outside = fabric.OUTSIDE
        # ML2/OVN's hosts are always Debian13Hosts.
        self.host_type = Host
        self.clouds_yaml = self.directory / "etc" / "clouds.yaml"

    def boot(self) -> None:
        """Make the networks, and start the database.

        The control machine shares the caller's network namespace, so its APIs are on loopback.
        """
        if not (NEUTRON_VENV / "bin/neutron-rpc-server").exists():
            raise LabError(f"{NEUTRON_VENV} has no Neutron: see tools/install-neutron --help")
        for name in ("etc", "log", "run"):
            (self.directory / name).mkdir(parents=True, exist_ok=True)
        self._write_cloud(auth_type="none", auth={"endpoint": config.API_URL})
        self.control.boot(own_network=False)
        fabric.build()
        fabric.wire("control", self.control.netns, "mgmt")
        self.control.netns.ip(f"address add {config.CONTROL_ADDRESS}/24 dev mgmt")
        self.database.start()

    def start(
        self,
        plugin: str = "router",
        extra: Config | None = None,
        venv: Path = NEUTRON_VENV,
        keystone: bool = False,
    ) -> None:
        """Start the whole control plane."""
        self.boot()
        if keystone:
            self.use_keystone()
        self.server.use(plugin, extra, venv)

    def use_keystone(self) -> None:
        """Put the API behind Keystone, from the server's next start."""
        if not self.keystone.service.running:
            self.keystone.start()
            self._write_cloud(auth=ADMINISTRATOR)

    def _write_cloud(self, **cloud: object) -> None:
        self.clouds_yaml.write_text(json.dumps({"clouds": {"lab": cloud}}, indent=2))

    def host(self, name: str) -> Host:
        return (Debian13Host if self.server.has_ovn else self.host_type)(self.directory, name)

    @property
    def hosts(self) -> list[Host]:
        return [host for host in map(self.host, HOSTS) if host.booted]

    @contextlib.contextmanager
    def _ovs_agents_frozen(self) -> Iterator[None]:
        """One whose call dies with the server wires no port for up to ten minutes."""
        with contextlib.ExitStack() as stack:
            for host in self.hosts if self.broker.service.running else ():
                stack.callback(host.ovs_agent.signal, "CONT")
                host.freeze_resting_ovs_agent()
            yield

    @contextlib.contextmanager
    def without_ovs_agents(self) -> Iterator[None]:
        """Afterwards they start anew, and rebuild their flows."""
        self.wait_settled()
        for host in self.hosts:
            host.ovs_agent.kill()
        try:
            yield
        finally:
            for host in self.hosts:
                host.resume_ovs_agent()
        self.wait_ovs_agents()

    def wait_ovs_agents(self) -> None:
        wait_for(
            lambda: all(host.ovs_agent_rests() for host in self.hosts),
            "the OVS agents to rest",
            BUSY_SERVER_DEADLINE,
        )

    def wait_settled(self) -> None:
        """Wait until no port changes during a whole idle round of the OVS agents.

        Traffic can flow before that and stop again: after a failover a stock server binds the router's
        ports anew, and an OVS agent that catches one unbound cuts it off until its next round.
        """

        def settled() -> bool:
            self.wait_ovs_agents()
            before = self.api.port_revisions()
            rounds = {host: host.ovs_agent_round() for host in self.hosts if host.ovs_agent.running}
            wait_for(
                lambda: all(host.ovs_agent_round() != old for host, old in rounds.items()),
                "another round of the OVS agents",
                BUSY_SERVER_DEADLINE,
            )
            self.wait_ovs_agents()
            return self.api.port_revisions() == before

        wait_for(settled, "the ports to settle", BUSY_SERVER_DEADLINE)

    def use_hosts(
        self, names: Sequence[str], agent: Agent | None = "l3agent", extra: Config | None = None
    ) -> list[Host]:
        """Have these hosts run this L3 agent with this extra configuration, doing only what is missing."""
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda name: self.use_host(name, agent, extra), names))

    def use_host(self, name: str, agent: Agent | None = "l3agent", extra: Config | None = None) -> Host:
        if self.server.has_ovn:
            return self.use_chassis(name)
        host = self.host(name)
        if not host.booted:
            host.build()
            host.start_ovs_agent()
        changed = host.configure_agent(extra)
        if agent is None:
            host.stop_agent()
        elif changed or host.agent != agent:
            self.restart_agent(host, agent)
        wait_for(
            lambda: host.ovs_agent.check() and self.api.agent(name, OVS_AGENT), f"the OVS agent of {name}"
        )
        return host

    def use_chassis(self, name: str) -> Debian13Host:
        """Have this host run ovn-controller, which stands in for both agents."""
        host = Debian13Host(self.directory, name)
        if not host.booted:
            host.build()
            host.start_ovn_controller()
        controller = host.service("ovn-controller")
        wait_for(lambda: controller.check() and self.api.find("agents", host=name), f"the chassis {name}")
        return host

    def restart_agent(self, host: Host, agent: Agent = "l3agent") -> None:
        """Restart or replace a host's L3 agent, and wait until the server has heard from the new one."""

        def started_at() -> str | None:
            return (self.api.agent(host.name, L3_AGENT) or {}).get("started_at")

        before = started_at()
        if host.agent == agent:
            host.stop_agent()
        host.use_agent(agent)
        wait_for(
            lambda: host.service(agent).check() and started_at() != before, f"the L3 agent of {host.name}"
        )

    def vm(self, name: str, network: Resource, host: str, **port_fields: object) -> Vm:
        """Boot a VM. Its port becomes active a few seconds later."""
        port = self.api.create(
            "ports",
            name=name,
            network_id=network["id"],
            device_owner="compute:nova",
            device_id=name,
            **{"binding:host_id": host},
            **port_fields,
        )
        vm = Vm(self.api, port, self.host(host))
        # Geneve's header is longer than VXLAN's.
        vm.boot(network["mtu"] if self.server.has_ovn else MTU)
        return vm

    def wipe(self) -> None:
        """Delete all VMs and all Neutron resources but the agents."""
        for port in self.api.find("ports", device_owner="compute:nova"):
            if port["binding:host_id"] in HOSTS:
                Vm(self.api, port, self.host(port["binding:host_id"])).power_off()
        self.api.delete_everything()
        self.outside.ip("neighbour flush all")
        # One that clears up an old flat network after it has wired the next deletes the next one's flows.
        self.wait_ovs_agents()
