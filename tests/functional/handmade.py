"""Namespaces made with `ip`, to test the daemons' drivers without the rest of a pass."""

import contextlib
import functools
import json
import os
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
import uuid
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler

import testtools

from l3agent import loading
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane import handback
from l3agent.dataplane.diagnostics import host_checks
from l3agent.dataplane.driver import guarded
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux_dataplane import LinuxDataplane
from l3agent.dataplane.namespace_pass import NamespacePass
from l3agent.features import registry
from l3agent.features.ha.driver import HaDriver
from l3agent.features.ha.feature import ConntrackdSettings, VrrpSettings
from l3agent.features.metadata.driver import MetadataDriver
from l3agent.features.metadata.feature import MetadataSettings
from l3agent.features.radvd.feature import Prefix, RouterAdvertisement, RouterAdvertisements
from l3agent.model.components import ComponentType, NamespaceId
from l3agent.model.values import IP, Cidr
from l3agent.state.namespace import Namespace
from l3agent.state.nat import MetadataRules, NatAndScopes
from l3agent.state.network import Address, Layout, Vrrp
from lab.waiting import wait_for

QR, HA = "qr-00000000-01", "ha-00000000-02"
ROUTER_V4, ROUTER_V6 = "10.0.0.1", "2001:db8::1"
GUEST_V4, GUEST_V6 = "10.0.0.5", "2001:db8::5"
ADVERTS = (RouterAdvertisement(QR, 1500, (Prefix(Cidr("2001:db8::/64"), "slaac"),)),)
VRRP = Vrrp(
    HA,
    IP("169.254.192.1"),
    7,
    50,
    Cidr("169.254.0.7/24"),
    may_start=True,
    addresses=tuple(
        Address(QR, Cidr(text)) for text in ("10.0.9.1/24", f"{ROUTER_V4}/24", f"{ROUTER_V6}/64")
    ),
)


UNCHECKED = {
    "ha_vrrp_advert_int": (VrrpSettings, "advert_int"),
    "ha_conntrackd_ipv4_mcast_addr": (ConntrackdSettings, "ipv4_mcast_addr"),
    "timeout_client": (MetadataSettings, "timeout_client"),
}


def eventually(condition, what, timeout=20):
    return wait_for(condition, what, timeout, step=0.02)


def ip(namespace, commands):
    return subprocess.run(
        ["ip", "-n", namespace, "-o", "-batch", "-"],
        input=commands,
        text=True,
        check=True,
        stdout=subprocess.PIPE,
    ).stdout


def processes(*words):
    """The pids whose command line has all these words."""
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline") as file:
            line = file.read().replace("\0", " ")
            if all(word in line for word in words):
                found.add(int(pid))
    return found


def kill(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


class Backend(socketserver.ThreadingUnixStreamServer):
    """Stands in for the metadata agent: it answers with the headers it got. `/hold` waits for `gate`."""

    daemon_threads = True
    request_queue_size = 1024

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/hold":
                self.server.held.append(self.headers["X-Neutron-Router-ID"])
                self.server.gate.wait(60)
            body = json.dumps([(name.lower(), value) for name, value in self.headers.items()]).encode()
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    def __init__(self, path):
        super().__init__(path, self.Handler)
        os.chmod(path, 0o666)
        self.gate, self.held = threading.Event(), []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients that hang up are part of the tests."""

    def stop(self):
        self.gate.set()
        self.shutdown()
        self.server_close()


def fetch(namespace, address=ROUTER_V4, port=9697, path="/", headers=(), source=None):
    """The status, and the headers that the backend saw."""
    connection = HTTPConnection(address, port, timeout=20, source_address=source and (source, 0))
    with contextlib.closing(connection):
        with netns.entered(namespace):
            connection.connect()
        connection.putrequest("GET", path)
        for header in headers:
            connection.putheader(*header)
        connection.endheaders()
        response = connection.getresponse()
        body = response.read()
        return response.status, [tuple(pair) for pair in json.loads(body)] if response.status == 200 else []


class Router:
    """A namespace with a guest behind it, and an HA link to nobody."""

    def __init__(self, kind="qrouter", router_id=None):
        self.id = router_id or str(uuid.uuid4())
        self.name, self.guest = NamespaceId(f"{kind}-{self.id}"), f"guest-{kind}-{self.id}"
        netns.create(self.guest)
        self.build()

    def build(self):
        netns.create(self.name)
        ip(
            self.name,
            f"""link set lo up
            link add {QR} up type veth peer eth0 netns {self.guest}
            link add {HA} up type veth peer eth1 netns {self.guest}
            address add {ROUTER_V4}/24 dev {QR}
            address add {ROUTER_V6}/64 dev {QR} nodad
            address add {VRRP.own_address}/18 dev {HA}""",
        )
        ip(
            self.guest,
            f"""link set eth0 up
            link set eth1 up
            address add {GUEST_V4}/24 dev eth0
            address add 10.0.0.6/24 dev eth0
            address add {GUEST_V6}/64 dev eth0 nodad""",
        )

    def delete_by_hand(self):
        ip(self.guest, "link delete eth0\nlink delete eth1")
        netns.remove(self.name)

    def wanted(self, adverts=(), metadata_proxy=False, **fields):
        redirect = MetadataRules(IP("192.0.2.254"), IP("2001:db8:ffff::1"), 9697, 1, metadata_proxy)
        wanted = Namespace(
            self.name, ComponentType.LEGACY, (), (), Layout(), NatAndScopes(metadata=redirect), **fields
        )
        return wanted.with_state(RouterAdvertisements(adverts)) if adverts else wanted

    def has(self, address):
        return f" {address}/" in ip(self.name, "address show")

    def served_as(self):
        """The router's id as the backend sees it, or None if nothing listens."""
        try:
            return dict(fetch(self.guest)[1]).get("x-neutron-router-id")
        except ConnectionRefusedError:
            return None

    def connect(self):
        with netns.entered(self.guest):
            return socket.create_connection((ROUTER_V4, 9697), timeout=20)


def only(*names):
    """For a class that repeats some of another's tests in other surroundings."""

    def drop_the_others(cls):
        inherited = {name for base in cls.__bases__ for name in dir(base) if name.startswith("test_")}
        assert inherited >= set(names)
        for name in inherited.difference(names):
            setattr(cls, name, None)
        return cls

    return drop_the_others


class Daemons:
    """All drivers of one dataplane, as a pass, a removal and a hand-back call them."""

    def __init__(self, settings):
        self.dataplane = LinuxDataplane(settings, registry.driver_types())
        self.host, self.flush, self.close = self.dataplane.host, self.dataplane.flush, self.dataplane.close
        self.drivers = self.host.drivers
        self.ha, self.metadata = (
            next(d for d in self.drivers if isinstance(d, k)) for k in (HaDriver, MetadataDriver)
        )

    def caught_up(self):
        """The drivers, once the loop has taken in what they have posted."""
        self.dataplane.loop.call(lambda: None).result()
        return self.drivers

    def plan(self, wanted):
        work = NamespacePass(wanted.name, dry_run=False)
        return [
            c for d in self.caught_up() for c in guarded(d.label, functools.partial(d.plan, work, wanted))
        ]

    def plan_removal(self, name):
        return [change for driver in self.caught_up() for change in driver.plan_removal(name)]

    def leftovers(self):
        return {name for driver in self.caught_up() for name in driver.leftovers()}

    def maintain(self):
        self.dataplane.maintain()

    def events(self, timeout):
        engine = self.dataplane.engine
        return self.dataplane.loop.call(lambda: engine.poll(engine.process, timeout)).result().result()

    def release(self):
        self.flush()
        return handback.release(self.host, [])[1]

    def released(self, name):
        return all(driver.is_released(name) for driver in self.caught_up())

    def finish_release(self, name):
        for driver in self.drivers:
            driver.finish_release(name)


class SupervisorTestCase(testtools.TestCase):
    # Of one generation.
    haproxy_processes = 1

    def setUp(self):
        super().setUp()
        self.assertEqual("1", os.environ.get("L3AGENT_ISOLATED"), "run this under tools/isolate")
        self.path = self.enterContext(tempfile.TemporaryDirectory(dir="/run", ignore_cleanup_errors=True))
        os.chmod(self.path, 0o755)
        self.addCleanup(lambda: kill(processes(f"{self.path}/")))
        self.options = {
            "state_path": self.path,
            "interface_driver": "linuxbridge",
            "ha_vrrp_fast_advert_int": 0.1,
            "metadata_shards": 1,
            "metadata_ipv6_address": "2001:db8:ffff::1",
        }
        self.settings = self.settings_with()
        self.backend = Backend(self.settings.of(MetadataSettings).socket)
        self.addCleanup(self.backend.stop)
        self.daemons = Daemons(self.settings)
        self.addCleanup(lambda: self.daemons.close())

    def settings_with(self, **options):
        """Also with values that oslo.config would refuse, and so a daemon's own check gets to see."""
        options = self.options | options
        settings = DataplaneSettings(
            loading.defaults(**{k: v for k, v in options.items() if k not in UNCHECKED})
        )
        for name in UNCHECKED.keys() & options.keys():
            kind, attribute = UNCHECKED[name]
            setattr(settings.of(kind), attribute, options[name])
        return settings

    def try_daemons(self, **options):
        with contextlib.closing(Daemons(self.settings_with(**options))) as daemons:
            return host_checks.try_daemons(daemons.host)

    def restart(self, **options):
        """A new agent, with these options changed."""
        self.daemons.close()
        self.options |= options
        self.settings = self.settings_with()
        self.daemons = Daemons(self.settings)

    def router(self, *arguments):
        router = Router(*arguments)
        self.addCleanup(netns.remove, router.name)
        self.addCleanup(netns.remove, router.guest)
        return router

    def plan(self, wanted):
        with netns.entered(wanted.name):
            return self.daemons.plan(wanted)

    def apply(self, *namespaces, flush=True):
        for wanted in namespaces:
            with netns.entered(wanted.name):
                for change in self.daemons.plan(wanted):
                    change.run()
        if flush:
            self.daemons.flush()

    def remove(self, name):
        for change in self.daemons.plan_removal(name):
            change.run()
        self.daemons.flush()

    def running(self, program):
        option = {"keepalived": "-P", "conntrackd": "-d", "radvd": "-C", "haproxy": "-f"}[program]
        return processes(f"{program} ", f" {option} ", f"{self.path}/")

    def files(self):
        found = {f"{folder}/{name}" for folder, _, names in os.walk(self.path) for name in names}
        return found - {self.settings.of(MetadataSettings).socket}
