"""A host: a thread with network and mount namespaces of its own, on which the real code runs."""

import concurrent.futures
import contextlib
import ctypes
import os
import threading
from pathlib import Path

import fixtures
from oslo_config import cfg

# ovs imports eventlet. Done first on a host's thread, that would keep the thread from ever being joined.
import l3agent.dataplane.ports.openvswitch  # noqa: F401
from l3agent import loading
from l3agent.admin.operations import SystemdNotifier
from l3agent.agent import offline, saved_routers
from l3agent.agent.tracker import DueSlots, Priority
from l3agent.cli import snapshot
from l3agent.config.settings import AgentSettings, DataplaneSettings, host_settings
from l3agent.dataplane.linux_dataplane import LinuxDataplane
from l3agent.features import registry
from l3agent.rpc.transport import AGENT_TOPIC, RpcTimeouts
from l3agent.service import Service
from lab.namespaces import Netns, run
from lab.waiting import wait_for

METADATA_IPV4, METADATA_IPV6 = "192.0.2.254", "2001:db8:ffff::fe"
_CLONE_FS, _CLONE_NEWNS, _CLONE_NEWNET = 0x200, 0x20000, 0x40000000
_MS_REC, _MS_PRIVATE = 0x4000, 0x40000
_libc = ctypes.CDLL(None, use_errno=True)


def _unshare():
    if (
        _libc.unshare(_CLONE_FS | _CLONE_NEWNS | _CLONE_NEWNET)
        or _libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None)
        or _libc.mount(b"host", b"/run/netns", b"tmpfs", ctypes.c_ulong(0), None)
    ):
        raise OSError(ctypes.get_errno(), "cannot make a host")
    return threading.get_native_id()


class Host:
    def __init__(self, cloud, name, mode, config):
        """`config` has options by section. The metadata proxy is off unless it turns that on."""
        self.cloud, self.name, self.mode = cloud, name, mode
        self.state_path = cloud.directory / name
        self.config_file = cloud.directory / f"{name}.conf"
        self._thread = concurrent.futures.ThreadPoolExecutor(1, name)
        self.tid = self.call(_unshare)
        self.netns = Netns(Path(f"/proc/{self.tid}/ns/net"))
        self.netns.sysctl({"net/ipv6/conf/default/disable_ipv6": 1})
        self.netns.ip("link set lo up")
        self.engine = self.service = self.agent = None
        self._sections = {
            "DEFAULT": {
                "host": name,
                "agent_mode": mode,
                "interface_driver": "linuxbridge",
                "state_path": self.state_path,
                "enable_metadata_proxy": False,
            },
            "l3agent": {"metadata_ipv4_address": METADATA_IPV4, "metadata_ipv6_address": METADATA_IPV6},
        }
        self.configure(config)

    def call(self, function, *arguments, **keywords):
        """Run a function on this host. Threads and processes that it starts stay here."""
        return self._thread.submit(function, *arguments, **keywords).result()

    def run(self, *command, **keywords):
        return self.call(run, *command, **keywords)

    def configure(self, config):
        """Change options, and restart the dataplane with them."""
        for section, values in config.items():
            self._sections.setdefault(section, {}).update(values)
        self.config_file.write_text(
            "".join(
                f"[{section}]\n" + "".join(f"{key} = {value}\n" for key, value in options.items())
                for section, options in self._sections.items()
            )
        )
        self.conf = loading.load(["--config-file", str(self.config_file)], cfg.ConfigOpts())
        self.settings = DataplaneSettings(self.conf, os.getuid(), os.getgid())
        self.restart()

    def stop(self):
        """End the agent and its dataplane. What they built keeps running."""
        if self.service:
            self.call(self.service.stop)
        if self.engine:
            self.call(self.engine.close)
        self.engine = self.service = self.agent = None

    def restart(self):
        """A new dataplane, which remembers nothing."""
        self.stop()
        self.engine = self.call(LinuxDataplane, self.settings, registry.driver_types())

    def driver(self, kind):
        return next(driver for driver in self.engine.host.drivers if isinstance(driver, kind))

    def feature(self, name):
        return next(feature for feature in self.agent.features if feature.name == name)

    def news(self):
        """What the dataplane has to tell now. Only for a host without an agent, which would take it."""
        wait_for_the_watcher(self)
        return self.engine.loop.call(lambda: self.engine.engine.poll(0, 0)).result().result()

    def examine(self):
        features = registry.enabled(host_settings(self.conf), self.conf)
        return self.call(
            self.engine.examine, [need for feature in features for need in feature.kernel_needs()]
        )

    def snapshot(self, neutron, known=frozenset()):
        host = host_settings(self.conf)
        return snapshot.collect(
            neutron, host, registry.enabled(host, self.conf), set(known), 60, lambda *_: None
        )

    def converge(self, dry_run=False):
        """One pass, as `l3agent apply --prune` makes it. Returns its report."""
        neutron, host = self.cloud.neutron, host_settings(self.conf)
        self.cloud.wire()
        if not dry_run and not self.service:
            saved_routers.discard(self.state_path)
        listed = [{"id": router.id} for router in neutron.routers_on(self.name)]
        report = self.call(
            offline.converge, neutron, listed, host, self.conf, self.engine, prune=True, dry_run=dry_run
        )
        self.pin_distributed_ports()
        return report

    def apply(self):
        """Like `converge`, but it must succeed. Returns the changes, as text."""
        return _changes(self.converge())

    def plan(self):
        return _changes(self.converge(dry_run=True))

    def start_agent(self, wait=True, sockets=False):
        """The whole service on threads, talking to the scripted server."""
        self.cloud.wire()
        self.asked_to_stop = threading.Event()
        parts = (self.cloud.neutron, RpcTimeouts(60, 600), self.engine, self.asked_to_stop.set)
        # After a fault the loop has ended, and the next question to it fails the test.
        service = self.call(Service, AgentSettings(self.conf), *parts, lambda: None)
        pause_repairs(service.agent.due, self.cloud.repairs_paused)
        self.classic, self.components = service.agent.endpoints[AGENT_TOPIC]
        self.operations = self.call(service.open_sockets, SystemdNotifier()) if sockets else None
        self.call(service.start, lambda endpoints: None)
        self.service, self.agent = service, service.agent
        if wait:
            self.wait_until_synced()
            self.settle()
        return self.agent

    def wait_until_synced(self, timeout=60):
        wait_for(lambda: self.agent.synced, f"the first sync of {self.name}", timeout)

    def push(self, objects, event_type="updated"):
        """Versioned objects of one type, as the server fans them out."""
        topic = f"neutron-vo-{objects[0]['versioned_object.name']}-"
        (endpoint,) = next(found for name, found in self.agent.endpoints.items() if name.startswith(topic))
        endpoint.push({}, resource_list=objects, event_type=event_type)

    def is_idle(self, with_retries=True):
        agent, queue = self.agent, self.agent.queue
        # The verdict is made on the loop: these collections change while this thread looks at them.
        return self.service.loop.ask(
            lambda: (
                not (
                    (len(queue) if with_retries else queue.in_flight or any(queue._ready.values()))
                    or agent.fetches._rechecks.unexplained
                    or agent.fetches._missing_neighbours.doubts
                    or agent.due.backlog()
                    or agent.passes.batches.of_slot
                )
            )
        )

    def settle(self, with_retries=True):
        """Wait until the agent has done all that it has been told of."""
        wait_for(lambda: self.is_idle(with_retries), f"{self.name} to be idle", 60)
        self.pin_distributed_ports()

    def pin_distributed_ports(self):
        """A DVR port has one MAC on all hosts, so frames for it must stay on the host, as with OVS."""
        if len(self.cloud.hosts) > 1:
            routers = self.cloud.neutron.routers
            ports = [port for router in routers if router.distributed for port in router.interfaces]
            lines = [f"fdb replace {port.mac} dev tap{port.id[:11]} master static sticky\n" for port in ports]
            if lines:
                self.netns.run("bridge", "-force", "-batch", "-", stdin="".join(lines), check=False)

    def namespaces(self):
        return set(os.listdir(f"/proc/{self.tid}/root/run/netns"))

    def namespace(self, name):
        return Netns(Path(f"/proc/{self.tid}/root/run/netns/{name}"))

    def close(self):
        """Remove all routers, which ends their daemons."""
        try:
            if self.agent or not self.engine:
                self.restart()
            nothing = type(self.cloud.neutron)()
            nothing.modes[self.name] = self.mode
            self.call(
                offline.converge,
                nothing,
                [],
                host_settings(self.conf),
                self.conf,
                self.engine,
                prune=True,
                dry_run=False,
            )
        finally:
            self.stop()
            self._thread.shutdown()


def wait_for_the_watcher(host):
    """Wait until the dataplane has read the events that have happened so far."""
    for _ in range(2):
        host.engine.loop.call(lambda: None).result(60)


def spying_on_roles(engine, told):
    """Meanwhile each role that the dataplane tells the service is also added to the list."""
    tell = engine.tell_role
    return fixtures.MockPatchObject(engine, "tell_role", lambda *news: (told.append(news), tell(*news)))


@contextlib.contextmanager
def holding_up(loop):
    """Meanwhile the dataplane's loop reads no event."""
    held, released = threading.Event(), threading.Event()
    loop.post(lambda: (held.set(), released.wait(60)))
    assert held.wait(60)
    try:
        yield
    finally:
        released.set()


def _changes(report):
    errors = report.errors + [f"{o.namespace}: {error}" for o in report.outcomes for error in o.errors]
    assert not errors, errors
    return [f"{outcome.namespace}: {change}" for outcome in report.outcomes for change in outcome.changes]


def pause_repairs(due, paused):
    """Hold back the passes that look for drift, or let them go, to keep damage in place.

    Call it on the loop.
    """
    waiting = vars(due).setdefault("waiting", {})

    def wake(slot, priority, request_id=None):
        if priority in (Priority.REPAIR, Priority.BACKGROUND):
            waiting[slot] = None
        else:
            DueSlots.wake(due, slot, priority, request_id)

    def remove(slot):
        waiting.pop(slot, None)
        DueSlots.remove(due, slot)

    due.wake, due.remove = wake, remove
    if not paused:
        del due.wake, due.remove
        for slot in vars(due).pop("waiting"):
            due.wake(slot, Priority.REPAIR)
