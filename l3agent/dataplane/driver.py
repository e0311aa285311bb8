"""What a feature's privileged half provides, and the parts of the dataplane that it may use."""

import contextlib
import dataclasses
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import ClassVar, Generic, NamedTuple, TypeVar

from pyroute2.netlink import NETLINK_NETFILTER

from l3agent.dataplane.daemons.programs import DaemonProgram
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.garp import Garp
from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux.netlink import NetlinkSocket
from l3agent.dataplane.namespace_pass import NamespacePass, Steps, awaiting
from l3agent.dataplane.nftables.driver import Netfilter
from l3agent.dataplane.ports.driver import InterfaceDriver, Plugger
from l3agent.dataplane.stock.nat_takeover import NatTakeover
from l3agent.errors import DataplaneError
from l3agent.model.components import NamespaceId
from l3agent.model.values import FeatureValue, Tagged
from l3agent.state.diagnostics import Finding
from l3agent.state.namespace import Change, Namespace, carry_out
from l3agent.state.network import ProxiedAddress

State = TypeVar("State", bound=FeatureValue)
Reader = TypeVar("Reader")


class SharedLock:
    """Many may share it, or one may have it alone."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sharers = 0

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        with self._changed:
            self._sharers += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharers -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._sharers)
            yield


@dataclasses.dataclass
class Host:
    """The long-lived parts of the dataplane, which all passes and drivers share."""

    runtime: Runtime
    interfaces: InterfaceDriver
    plugger: Plugger
    netfilter: Netfilter
    nat_takeover: NatTakeover
    garp: Garp
    # Begins to listen to a namespace's events. A pass calls it before it reads the namespace.
    listen_in: Callable[[NamespaceId], None]
    drivers: list["Driver"] = dataclasses.field(default_factory=list)
    # A `fip-` namespace's own pass would take a router's half-built share for a leftover.
    fip_lock: SharedLock = dataclasses.field(default_factory=SharedLock)
    # By namespace. Both only make things prompt: a sweep, or the next ARP request, does the rest.
    plugged: dict[str, frozenset[str]] = dataclasses.field(default_factory=dict)
    advertised: dict[str, frozenset[ProxiedAddress]] = dataclasses.field(default_factory=dict)

    def forget(self, name: NamespaceId) -> Future[None]:
        """Drop all that is kept of a namespace, and close the sockets in it."""

        def on_the_loop() -> None:
            for driver in self.drivers:
                driver.forget(name)
            for part in (self.garp, self.netfilter, self.nat_takeover):
                part.forget(name)
            self.plugged.pop(name, None)
            self.advertised.pop(name, None)

        return self.runtime.loop.call(on_the_loop)


class DaemonTrial(NamedTuple):
    """How `doctor` tries one daemon in a throwaway namespace."""

    program: DaemonProgram
    # It returns what the daemon did, for people, or raises DataplaneError.
    run: Callable[[], str]
    # If the host does without it, this returns what is lost. A failure is then only a warning.
    loss: Callable[[], str | None] = lambda: None


class Driver:
    """The base of a feature's privileged half. It is there also while the feature is off, to clean up.

    Several namespaces are worked on at once, but each by one worker at a time.
    """

    # What a change that cannot even be planned is called.
    label: ClassVar[str] = ""
    # The daemons that it starts, through the keeper if there is one.
    programs: ClassVar[tuple[DaemonProgram, ...]] = ()

    def __init__(self, host: Host) -> None:
        self.host, self.runtime = host, host.runtime
        self.loop, self.engine = host.runtime.loop, host.runtime.engine

    def prepare(self, work: NamespacePass, wanted: Namespace) -> Steps:
        """Act before the namespace gets its rules and ports. An error leaves it as it is."""
        yield from ()

    def plan(self, work: NamespacePass, wanted: Namespace) -> list[Change]:
        """The changes to its daemons. The namespace's ports and addresses are in place when these run."""
        return []

    def pids(self, wanted: Namespace) -> Iterable[int | None]:
        """The processes whose end brings the namespace a pass."""
        return ()

    def settle(self, work: NamespacePass, wanted: Namespace) -> Steps:
        """Carry out `plan`. A daemon that dies meanwhile stays expected, so that its end brings a pass."""
        running = {*self.pids(wanted)}
        if changes := guarded(self.label, lambda: self.plan(work, wanted)):
            yield from work.in_thread(self.runtime.pool, work.run, changes)
            ends_one = any(change.action == "remove" or change.effect == "restart" for change in changes)
            running = {*self.pids(wanted), *(() if ends_one else running)}
        work.expected.pids += tuple(filter(None, running))

    def plan_removal(self, name: NamespaceId) -> list[Change]:
        """The changes for a namespace that is about to go, or has gone."""
        return []

    def leftovers(self) -> Iterable[NamespaceId]:
        """The namespaces that it has files or daemons for."""
        return ()

    def forget(self, name: NamespaceId) -> None:
        """Drop what it keeps in memory of a namespace. This runs on the loop."""

    def maintain(self) -> None:
        """Look after what belongs to no single pass. While an agent runs, this is called every 2 s."""

    def answer(self, question: Tagged) -> object:
        """The answer to one of the feature's `Question`s, or NotImplemented for any other."""
        return NotImplemented

    def trials(self, name: NamespaceId) -> Iterable[DaemonTrial]:
        """For `doctor`: the daemons that this host has a use for, to be tried in this namespace."""
        return ()

    def examine(self) -> Iterable[Finding]:
        """For `doctor`: how the host's own settings suit the feature."""
        return ()

    def clear_trial(self, name: NamespaceId) -> None:
        carry_out(self.plan_removal(name))

    def consequences(self) -> Iterable[str]:
        """What tenants will lose under the stock agent. Nothing is changed."""
        return []

    def release(self) -> list[str]:
        """Prepare for a stock agent that starts next. Returns what the operator should know."""
        return []

    def is_released(self, name: NamespaceId) -> bool:
        """Whether the stock agent's daemons do all that ours did in this namespace."""
        return True

    def finish_release(self, name: NamespaceId) -> None:
        """Drop what is still ours in a namespace that the stock agent serves now."""

    def close(self) -> None:
        """Close its sockets, and leave the daemons running. This runs on the loop."""


def guarded(what: str, plan: Callable[[], list[Change]]) -> list[Change]:
    """A daemon that cannot even be planned becomes one step that fails."""
    try:
        return plan()
    except DataplaneError as error:
        failure = error

    def fail() -> None:
        raise failure

    return [Change("add", "daemon", what, fail)]


class ReadingDriver(Driver, Generic[State, Reader]):
    """The base of a driver that reads, on the loop, a socket in each namespace that has its state."""

    state_type: type[State]

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        # By namespace: its inode and state when the socket was opened, the socket, and its reader.
        self._open: dict[NamespaceId, tuple[object, socket.socket, Reader]] = {}

    def open(self, name: NamespaceId, netlink: NetlinkSocket, state: State) -> Reader:
        """Subscribe to the events, on a new netfilter socket in the namespace."""
        raise NotImplementedError

    def read(self, reader: Reader) -> None:
        raise NotImplementedError

    def prepare(self, work: NamespacePass, wanted: Namespace) -> Steps:
        name, state = wanted.name, wanted.state(self.state_type)
        if not work.dry_run and (state or name in self._open):
            with work.going_on():
                yield from awaiting(
                    self.loop.call(lambda: self._watch(name, state) if state else self.forget(name))
                )

    def _watch(self, name: NamespaceId, state: State) -> None:
        subject = netns.identity(name), state
        if name not in self._open or self._open[name][0] != subject:
            self.forget(name)
            with contextlib.ExitStack() as on_failure, netns.entered(name) as inside:
                netlink = on_failure.enter_context(
                    contextlib.closing(NetlinkSocket(inside, NETLINK_NETFILTER))
                )
                reader = self.open(name, netlink, state)
                on_failure.pop_all()
            self._open[name] = subject, netlink.receiver, reader
            self.loop.add_reader(netlink.receiver.fileno(), lambda: self.read(reader))

    def forget(self, name: NamespaceId) -> None:
        if name in self._open:
            with self._open.pop(name)[1] as receiver:
                self.loop.remove_reader(receiver.fileno())

    def close(self) -> None:
        for name in list(self._open):
            self.forget(name)
