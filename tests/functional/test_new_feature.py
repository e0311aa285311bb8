"""A feature is one module and one line of the registry: these need no change outside this file."""

import contextlib
import functools
import os
import socket
import sys

from l3agent.config.settings import Settings, daemons_path, option
from l3agent.dataplane.daemons.daemon import Command, ManagedDaemon
from l3agent.dataplane.daemons.programs import DaemonProgram, Signature
from l3agent.dataplane.driver import Driver
from l3agent.features import registry
from l3agent.features.feature import Feature, ServiceRow
from l3agent.model.parsing import parse
from l3agent.model.values import FeatureValue, PortNumber, Text, Value
from l3agent.privsep import context
from l3agent.rpc.transport import Method, Topic
from l3agent.state.feature_table import FilterChain, TablePart
from lab import probes
from lab.waiting import wait_equal, wait_for
from tests.functional import handmade
from tests.functional.support.cloud import FAR, CloudTestCase
from tests.functional.support.operations import ask, operate
from tests.functional.support.sites import PATIENT, arrives


class Block(Value, frozen=True):
    id: Text
    port: PortNumber


class PortBlocking(Feature):
    name = "port_blocking"
    extensions = ("port_blocking",)
    topics = (Topic("port-blocks", "1.0", {"blocks_changed": lambda message: [message["router_id"]]}),)
    saved_as = tuple[Block, ...]

    def fetch(self, calls, router, component, current):
        return parse(calls.api.call(Method("get_blocks"), router_id=router.id), self.saved_as, "blocks")

    def extend(self, wanted, component, data):
        parts = (
            TablePart(
                f"block {block.id}",
                (FilterChain("drop_blocked", (f"udp dport {block.port} drop",), "forward"),),
            )
            for block in data or ()
        )
        return wanted.with_table(self.name, parts, provisional=data is None)

    def statuses(self, data, outcome):
        failed = any(not f.change or f.change.feature == self.name for f in outcome.failures)
        return {block.id: "ERROR" if failed else "ACTIVE" for block in data}

    def report(self, api, router_id, statuses):
        api.call(Method("set_block_statuses"), statuses=statuses)


class EchoSettings(Settings):
    confs_path: str = option("echo", "$state_path/echo", "", daemons_path, name="echo_confs")
    greeting: str = option("echo", "hello", "")


class EchoWanted(FeatureValue, frozen=True):
    port: PortNumber


class EchoRuns(FeatureValue, frozen=True):
    pid: int | None


class Echo(Feature):
    """A daemon in each router that answers UDP with the operator's greeting."""

    name = "echo"
    extensions = ("echo",)
    settings_classes = (EchoSettings,)
    driver = f"{__name__}:EchoDriver"
    saved_as = PortNumber

    def fetch(self, calls, router, component, current):
        return parse(calls.api.call(Method("get_echo_port")), PortNumber, "the port")

    def extend(self, wanted, component, data):
        return wanted.with_state(EchoWanted(data))

    def describe(self, data, outcome):
        runs = outcome.report(EchoRuns)
        yield ServiceRow("echo", "one", "", "ACTIVE" if runs and runs.pid else "DOWN", f"port {data}")


ECHO_DAEMON = """
import os, signal, socket, sys
def load(*_):
    global server, greeting
    port, greeting = open(sys.argv[1]).read().split()
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind(("", int(port)))
    server.settimeout(0.05)
load()
signal.signal(signal.SIGHUP, load)
if not os.fork():
    open(sys.argv[2], "w").write(str(os.getpid()))
    while True:
        try:
            server.sendto(greeting.encode(), server.recvfrom(9)[1])
        except OSError:
            pass
"""
ECHOD = DaemonProgram(
    "echod", is_script=True, directory=lambda host: ("echo_confs", host.of(EchoSettings).confs_path)
)


class StartEcho(Command, frozen=True):
    def arguments(self, settings):
        files = f"{settings.of(EchoSettings).confs_path}/{self.namespace}"
        return [
            "-c",
            'exec "$@"',
            "-",
            sys.executable,
            "-c",
            ECHO_DAEMON,
            f"{files}.conf",
            f"{files}.pid",
            "echod",
        ]


class EchoDriver(Driver):
    label, programs = "echod", (ECHOD,)

    def daemon(self, name):
        runtime, files = self.runtime, f"{self.runtime.settings.of(EchoSettings).confs_path}/{name}"
        signature = Signature(ECHOD, f" {files}.conf ")
        return ManagedDaemon(runtime.table, runtime.launcher, signature, f"{files}.pid", f"{files}.conf")

    def plan(self, work, wanted):
        if not (state := wanted.state(EchoWanted)):
            return self.plan_removal(wanted.name)
        text = f"{state.port} {self.runtime.settings.of(EchoSettings).greeting}"
        return self.daemon(wanted.name).plan(text, StartEcho(wanted.name))

    def settle(self, work, wanted):
        yield from super().settle(work, wanted)
        work.reports.append(EchoRuns(self.daemon(wanted.name).pid()))

    def plan_removal(self, name):
        return self.daemon(name).plan_removal()

    def pids(self, wanted):
        return [self.daemon(wanted.name).pid()]


class OverTheWire:
    """A dataplane whose calls are encoded and checked, as between the agent's two processes."""

    def __init__(self, dataplane):
        self.dataplane = dataplane

    def __getattr__(self, method):
        if method not in context.METHODS:
            return getattr(self.dataplane, method)
        return lambda *given: context.decode_result(
            method, context.serve(self.dataplane, method, context.encode(given))
        )


class NewFeatureTest(CloudTestCase):
    def setUp(self):
        super().setUp()
        self.patch(registry, "MODULES", [*registry.MODULES, __name__])

    def test_a_daemon_with_an_option_a_reload_a_respawn_and_a_row_in_status(self):
        host = self.cloud.host(agent={"extensions": "echo"}, echo={"greeting": "hi"})
        host.engine = OverTheWire(host.engine)
        network, port = self.cloud.network("10.1.1.0/24"), [7000]
        router = self.cloud.router(None, network, hosts=[host])
        guest = self.cloud.vm(network, host)
        self.neutron.rpc_get_echo_port = lambda: port[0]
        running = functools.partial(handmade.processes, "echod", f"{host.state_path}/")

        def greeting():
            with guest.entered(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
                asker.settimeout(0.2)
                asker.sendto(b"?", (router.interfaces[0].ipv4, port[0]))
                with contextlib.suppress(OSError):
                    return asker.recv(9)

        operate(self, host)
        wait_equal(b"hi", greeting, "the daemon", PATIENT)
        (row,) = ask(host, "status")["components"][0]["services"]
        self.assertEqual(("echo", "ACTIVE", "port 7000"), (row["kind"], row["status"], row["detail"]))

        first, port[0] = running(), 7001
        host.service.loop.post(lambda: host.agent.sync.contact_made("reconnected"))
        wait_equal(b"hi", greeting, "the reload", PATIENT)
        self.assertEqual(first, running())

        handmade.kill(first)
        wait_for(lambda: running() - first and greeting(), "another daemon", PATIENT)

        router.hosts.clear()
        self.cloud.notify(router)
        wait_equal(set(), running, "its end", PATIENT)
        wait_equal([], lambda: os.listdir(host.state_path / "echo"), "its files to go", PATIENT)

    def test_from_its_message_to_its_rule_and_its_status(self):
        host = self.cloud.host(agent={"extensions": "port_blocking"})
        external, network = self.cloud.network("203.0.113.0/24"), self.cloud.network("10.1.1.0/24")
        router = self.cloud.router(external, network, hosts=[host])
        guest, outside = self.cloud.vm(network, host), self.cloud.outside(external)
        blocks, statuses = [], {}
        self.neutron.rpc_get_blocks = lambda router_id: blocks
        self.neutron.rpc_set_block_statuses = lambda **told: statuses.update(told["statuses"])

        def passes(port):
            return probes.udp_exchange(guest, outside, FAR[4], port, timeout=PATIENT)[0] is not None

        def announce():
            host.agent.endpoints["port-blocks"][0].blocks_changed({}, router_id=router.id)

        host.start_agent()
        self.assertTrue(passes(5000))
        blocks.append({"id": "first", "port": 5000})
        announce()
        wait_equal({"first": "ACTIVE"}, lambda: statuses, "the status", PATIENT)
        self.assertEqual((False, True), (arrives(guest, outside, FAR[4], 5000), passes(5001)))

        # A reply that is no good leaves the table as it is.
        blocks.append({"id": "second", "port": "5001 accept"})
        host.restart()
        host.start_agent(wait=False)
        wait_for(lambda: "Keeping the last good state" in self.log.output, "the complaint", PATIENT)
        host.wait_until_synced()
        self.assertFalse(arrives(guest, outside, FAR[4], 5000))

        blocks.clear()
        announce()
        edge = host.namespace(router.qrouter)
        wait_equal("table inet l3agent\n", lambda: edge.run("nft", "list tables"), "its table to go", PATIENT)
        self.assertTrue(passes(5000))
