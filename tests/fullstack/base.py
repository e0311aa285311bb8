"""The lab that the full-stack tests of one worker share."""

import contextlib
import functools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import testtools
from testtools import content

from lab.api import L3_AGENT
from lab.cloud import DIRECTORY_VARIABLE, Lab
from lab.hosts import Agent, Host

DIRECTORY = Path(__file__).resolve().parents[2] / ".lab-tests"

GATEWAY_PORT_GRACE = 5

# With LAB_AGENT=stock, the tests show how the stock agent does.
AGENT = os.environ.get("LAB_AGENT", "l3agent")


def new_lab():
    DIRECTORY.mkdir(exist_ok=True)
    lab = Lab(Path(tempfile.mkdtemp(dir=DIRECTORY, prefix="lab-")))
    lab.directory.chmod(0o755)
    return lab


@functools.cache
def shared_lab():
    """The standing lab when run through `tools/lab run`; otherwise a new one, with only its database."""
    if standing := os.environ.get(DIRECTORY_VARIABLE):
        return Lab(Path(standing))
    lab = new_lab()
    lab.boot()
    return lab


def agent_config(name):
    backend = {"backend": "eventlet"} if name in ("net2", "cmp2") else {}
    return {
        "DEFAULT": {"ha_conntrackd_enabled": True},
        "l3agent": {"agent_gateway_port_grace": GATEWAY_PORT_GRACE, **backend},
    }


def use_hosts(*names: str, agent: Agent = AGENT, configure=agent_config) -> list[Host]:
    """Have these hosts up with the tests' configuration. Others that are up stay up."""
    lab = shared_lab()
    return together(*(functools.partial(lab.use_host, name, agent, configure(name)) for name in names))


@contextlib.contextmanager
def paused(*names: str):
    """Freeze these hosts' L3 agents. Their notifications wait for them."""
    services = [host.service(host.agent) for host in map(shared_lab().host, names)]
    for service in services:
        service.signal("STOP")
    try:
        yield
    finally:
        for service in services:
            service.signal("CONT")


def together(*calls):
    """Make the calls at the same time, and return their results."""
    with ThreadPoolExecutor(len(calls) or 1) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def leftovers(hosts, *router_ids):
    """By host: the namespaces, switch ports and daemons of L3 agents, and files named after these routers."""
    found = {}
    for host in hosts:
        files = host.run("find", "/var/lib/neutron", check=False).splitlines()
        found[host.name] = [
            *host.namespaces(),
            *(port for port in host.ovs_ports() if port.startswith(("qr-", "qg-", "sg-", "fg-", "ha-"))),
            *host.run("pgrep", "-l", "keepalived|conntrackd|radvd|haproxy", check=False).splitlines(),
            *(file for file in files if any(id in file for id in router_ids)),
        ]
    return {name: things for name, things in found.items() if things}


def rules_taken_for_foreign(host):
    """A takeover logs each rule in the stock chains that it does not know for the stock agent's."""
    return [
        line for line in host.service("l3agent").output().splitlines() if "went with the stock chains" in line
    ]


class LabTestCase(testtools.TestCase):
    """Adds the end of what each L3 agent and the server logged to the report of a failure."""

    def setUp(self):
        super().setUp()
        self.lab = shared_lab()
        self.api = self.lab.api
        self._log_sizes = {log: log.stat().st_size for log in self._logs()}
        self.addOnException(self._attach_logs)
        self.addOnException(self._save_wiring)

    def _logs(self):
        names = ("l3agent", "stock", "handback", "api", "rpc")
        return [log for name in names for log in (self.lab.directory / "log").glob(f"*-{name}.log")]

    def _attach_logs(self, exc_info):
        for log in self._logs():
            lines = log.read_bytes()[self._log_sizes.get(log, 0) :].decode(errors="replace").splitlines()
            if log.name.startswith("control"):
                lines = [line for line in lines if " ERROR " in line]
            if lines:
                self.addDetail(log.name, content.text_content("\n".join(line[:300] for line in lines[-40:])))

    def _save_wiring(self, exc_info):
        """The switches and the bindings as they are now tell a fault of layer 2 from one of ours."""
        dump = "ovs-vsctl show; for b in int tun; do ovs-ofctl --names -O OpenFlow13 dump-flows br-$b; done"
        parts = [f"# {host.name}\n{host.run('sh', '-c', dump, check=False)}" for host in self.lab.hosts]
        for table in ("ports", "ml2_port_bindings", "ml2_distributed_port_bindings"):
            parts += [f"# {table}", *map(" ".join, self.lab.database.sql(f"select * from {table}"))]
        (self.lab.directory / "log" / f"wiring-{self.id()}.txt").write_text("\n".join(parts))


class ScenarioTestCase(LabTestCase):
    """Tests that share what `build` makes in an emptied lab. Each leaves that in working order."""

    plugin = "router"
    hosts = ("net1", "net2", "cmp1", "cmp2")
    agent: Agent = AGENT
    _built = False
    server_config = None
    agent_config = staticmethod(agent_config)

    @classmethod
    def build(cls, lab):
        raise NotImplementedError

    def setUp(self):
        super().setUp()
        if type(self)._built:
            self._start_everything()
        else:
            self._empty_the_lab()
            self.build(self.lab)
            type(self)._built = True

    @classmethod
    def tearDownClass(cls):
        cls._built = False
        lab = shared_lab()
        if lab.server.running and lab.broker.service.running:
            lab.wipe()

    def use_up(self):
        """For a test that does not leave things in working order: the next one gets a new build."""
        type(self)._built = False

    def _start_everything(self):
        self.lab.server.use(self.plugin, self.server_config)
        for host in map(self.lab.host, self.hosts):
            if not host.agent:
                use_hosts(host.name, agent=self.agent, configure=self.agent_config)

    def _empty_the_lab(self):
        lab = self.lab
        # Agents that start anew see at once what the server offers.
        unwanted = [
            host for host in lab.hosts if host.name not in self.hosts or lab.server.plugin != self.plugin
        ]
        together(*(host.stop_agent for host in unwanted))
        lab.server.use(self.plugin, self.server_config)
        lab.wipe()
        for agent in lab.api.find("agents", agent_type=L3_AGENT):
            if agent["host"] not in self.hosts:
                lab.api.delete("agents", agent["id"])
        hosts = use_hosts(*self.hosts, agent=self.agent, configure=self.agent_config)
        # A first sync makes the server schedule routers. If that meets the creation of an HA router, the
        # server can fail halfway, and leave the host bound to it with no HA port.
        together(*(host.wait_ready for host in hosts if host.agent == "l3agent"))
