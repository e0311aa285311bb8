"""A host and a line to the server that can be slow and fail."""

import collections
import functools
import itertools
from concurrent.futures import Future

from msgspec.structs import replace

from l3agent.dataplane.drift import DriftDetector
from l3agent.dataplane.engine import Engine
from l3agent.dataplane.namespace_pass import waiting_for
from l3agent.errors import DataplaneEnded, ServerTimeout
from l3agent.features.vpn.state import Tunnels, TunnelState, TunnelStates, tunnels_of
from l3agent.model.components import NamespaceId
from l3agent.state.dataplane import Survey
from l3agent.state.namespace import Absent, Difference, Failure, Outcome
from tests.unit.simulation.loop import NothingYet

PERIODIC_CALLS = ("report_state", "get_service_plugin_list", "get_firewall_groups_for_project")


def is_periodic(name, arguments):
    """The VPN's poll asks which agent a gateway's host has."""
    return name in PERIODIC_CALLS or arguments.get("resource_type") == "Agent"


class Line:
    """A transport. `fault` is called with a method's name and arguments, and may raise."""

    def __init__(self, neutron, loop):
        self.neutron, self.loop = neutron, loop
        self.latency = lambda name, arguments: 0.01
        self.fault = lambda name, arguments: None
        # By topic, the type of error with which all its calls fail.
        self.dead_topics = {}
        # Called with a method's name, its arguments and the reply that the agent gets.
        self.answered = lambda name, arguments, reply: None
        # (time, name, arguments)
        self.calls = []
        self.busy_until = 0

    def call(self, method, arguments, timeout=None):
        self.calls.append((self.loop.now(), method.name, arguments))
        latency = self.latency(method.name, arguments)
        try:
            if error := self.dead_topics.get(method.topic):
                raise error(f"{method.name}: {method.topic} is dead")
            self.fault(method.name, arguments)
            reply = self.neutron.call(method, arguments)
            if latency > timeout:
                # The server has done the work all the same.
                raise ServerTimeout(f"{method.name}: no answer within {timeout:g} s")
            self.answered(method.name, arguments, reply)
            return reply
        except ServerTimeout:
            latency = timeout
            raise
        finally:
            self.loop.take(latency)
            if not is_periodic(method.name, arguments):
                self.busy_until = max(self.busy_until, self.loop.now())

    def made(self, name):
        return [arguments for _, called, arguments in self.calls if called == name]


def failing(error, *names):
    """For `Line.fault`: these methods fail, or all."""

    def fault(name, arguments):
        if name in names or not names:
            raise error(f"{name} failed")

    return fault


def unordered(wanted):
    """To the kernel, the order in which these were added means nothing."""

    def sort(value, *names):
        return replace(value, **{name: tuple(sorted(getattr(value, name), key=repr)) for name in names})

    lists, link = ("addresses", "routes", "rules", "neighbours"), wanted.fip_link
    return replace(
        wanted,
        layout=sort(wanted.layout, *lists),
        nat=sort(wanted.nat, "floating"),
        fip_link=link and replace(sort(link, "announced"), layout=sort(link.layout, *lists)),
    )


def keeping_what_is_unknown(job, present):
    there = {table.feature: table for table in present.tables}
    tables = tuple(there.get(table.feature, table) if table.provisional else table for table in job.tables)
    states, tunnels = job.states, tunnels_of(job)
    if tunnels is None or any(tunnel.ike.key is None for tunnel in tunnels):
        states = (*(s for s in states if not isinstance(s, Tunnels)), *filter(None, [present.state(Tunnels)]))
    return replace(job, tables=tables, states=states)


class FakeHost:
    """Implements `Dataplane` with the real engine and drift detector, over a kernel that is only a model.

    A namespace is the wanted state that it was last given.
    """

    def __init__(self, loop=None):
        self.namespaces, self.roles = {}, {}
        # Namespaces that lack something.
        self.damaged = set()
        self.duration = lambda jobs: 0.02
        # Called with a job. Returns how long it waits for the switch or a daemon.
        self.wait = lambda job: 0
        # Called with a job. Returns its failures.
        self.fault = lambda job: ()
        # (time, job)
        self.passes = []
        # The namespaces in which a pass began while another was going on.
        self.overlaps = []
        # Called for each event. Returns its delay, or None if it is lost in an overflow.
        self.event_delay = lambda: 0
        # Called with a new HA port. Returns the seconds until the L2 agent has wired it.
        self.wiring_delay = lambda device: 0
        # The HA ports that are not wired yet, and the namespaces whose keepalived waits for that.
        self.unwired, self.unstarted = set(), set()
        self._processes = itertools.count(1)
        self.busy_until = 0
        self.ended_threads = ()
        self.restart(loop)

    def restart(self, loop):
        """A new process, which watches a namespace only from its first pass."""
        if loop is not getattr(self, "loop", None):
            # Their timers went with the last agent's loop.
            self.unwired.clear()
        self.loop, self._watched, self._in_pass = loop, set(), set()
        self._poll, self._died = None, False
        if loop:
            self.engine = Engine(
                loop, DriftDetector(lambda pid, ended: None), functools.partial(self._steps, self._in_pass)
            )
            self.engine.process += next(self._processes)

    def die(self):
        """The process ends, and the next call starts another."""
        self.restart(self.loop)
        self._died = True
        self.loop.wake_polls()

    def _take(self, seconds):
        if self.loop:
            self.loop.take(seconds)

    def survey(self):
        links = {name: {} for name in self.namespaces if name.is_fip}
        for link in filter(None, (wanted.fip_link for wanted in self.namespaces.values())):
            links.setdefault(link.namespace, {})[link.peer] = link.layout.addresses[0].cidr.network
        return Survey(tuple(sorted(self.namespaces)), any(not name.is_fip for name in self.namespaces), links)

    def with_outdated_file(self, names):
        return [name for name in names if name in self.namespaces and self.namespaces[name].has_outdated_file]

    def submit(self, jobs):
        self._take(0.001)
        self.loop.post(functools.partial(self.engine.submit, jobs))
        return self.engine.process

    def reconcile(self, jobs, dry_run):
        fips_first = sorted(jobs, key=lambda job: 1 if not job.name.is_fip else 2 * isinstance(job, Absent))
        outcomes = {job.name: self._pass(job) for job in fips_first}
        return [outcomes[job.name] for job in jobs]

    def _steps(self, in_pass, task):
        job, work = task.job, task.work
        if job.name in in_pass:
            self.overlaps.append(job.name)
        in_pass.add(job.name)
        self.passes.append((self.loop.now(), job))
        if task is next(iter(task.batch.values())):
            self._take(self.duration([each.job for each in task.batch.values()]))
        if wait := self.wait(job):
            self.loop.after(wait, functools.partial((answer := Future()).set_result, None))
            self.busy_until = max(self.busy_until, self.loop.now() + wait)
            yield answer
        leaving = (other.done for name, other in task.batch.items() if not name.is_fip)
        yield from waiting_for(leaving if job.name.is_fip and isinstance(job, Absent) else [task.fip])
        if in_pass is not self._in_pass:
            # Its process has ended.
            yield Future()
        is_new, outcome = job.name not in self.namespaces, self._pass(job)
        for field in ("primary", "broken", "in_use"):
            setattr(work, field, getattr(outcome, field))
        work.changes, work.failures, work.reports = map(
            list, (outcome.changes, outcome.failures, outcome.reports)
        )
        work.is_watched = job.name in self._watched
        if work.is_watched and not outcome.broken and (wanted := self.namespaces[job.name]).vrrp:
            self._start_vrrp(wanted, work.expected, is_new)
            # keepalived takes a while, and the port's state has been read.
            self._take(0.05)
        self.busy_until = max(self.busy_until, self.loop.now())
        in_pass.remove(job.name)

    def _start_vrrp(self, wanted, expected, is_new):
        device = wanted.vrrp.device

        def wire():
            self.unwired.discard(device)
            self._event(None, device, lambda was: was.wired.get(device) is False)

        if is_new and (delay := self.wiring_delay(device)):
            self.unwired.add(device)
            self.loop.after(delay, wire)
        expected.ports, expected.wired[device] = wanted.ports, device not in self.unwired
        (self.unstarted.add if device in self.unwired else self.unstarted.discard)(wanted.name)

    def _users(self, fip):
        return [name for name, ns in self.namespaces.items() if ns.fip_link and ns.fip_link.namespace == fip]

    def _pass(self, job):
        name, present = job.name, self.namespaces.get(job.name)
        failures = tuple(self.fault(job))
        if any(failure.change is None for failure in failures):
            return Outcome(name, failures=failures, broken=True)
        if isinstance(job, Absent):
            return self._remove(name)
        if job.fip_link and job.fip_link.namespace not in self.namespaces:
            link = Difference("add", "device", job.fip_link.device, job.fip_link.device)
            return Outcome(name, failures=(Failure("fip- is missing", link),))
        if job.fip_link_unknown and present:
            job = replace(job, fip_link=present.fip_link)
        if present:
            job = keeping_what_is_unknown(job, present)
        changes = []
        if name in self.damaged:
            changes.append(Difference("add", "route", "what was removed"))
        if not present or unordered(job) != unordered(present):
            changes.append(Difference("change" if present else "add", "namespace", name))
            if name.is_fip and present and job.ports != present.ports:
                self.damaged.update(self._users(name))
        self.damaged.discard(name)
        self.namespaces[name] = job
        if not job.vrrp:
            self.roles.pop(name, None)
            self.unstarted.discard(name)
        elif name not in self.roles or name not in self._watched:
            self._watched.add(name)
            self.set_role(name, self.roles.get(name, False))
        self._watched.add(name)
        tunnels = tunnels_of(job)
        reports = () if tunnels is None else (TunnelStates({tunnel.id: TunnelState() for tunnel in tunnels}),)
        return Outcome(name, tuple(changes), failures, primary=self.roles.get(name), reports=reports)

    def _remove(self, name):
        if self._users(name):
            return Outcome(name, in_use=True)
        self.roles.pop(name, None)
        self.unstarted.discard(name)
        if self.loop:
            self.engine.tell_role(name, None)
        self._watched.discard(name)
        self.damaged.discard(name)
        return Outcome(
            name, (Difference("remove", "namespace", name),) if self.namespaces.pop(name, None) else ()
        )

    def set_role(self, name, primary):
        self.roles[name] = primary
        if self.loop and name in self._watched:
            tell = self.engine.tell_role
            self.loop.post(lambda: tell(NamespaceId(name), self.roles.get(name)))

    def _event(self, place, subject, is_drift, program=None):
        delay, drift = self.event_delay(), self.engine.drift
        if delay is None:
            self.loop.post(drift.events_lost)
        else:
            self.loop.after(
                delay, lambda: drift.add(place and NamespaceId(place), subject, is_drift, program)
            )

    def damage(self, name, program="ip"):
        self.damaged.add(name)
        if name in self._watched:
            self._event(name, "route", lambda expected: True, program)

    def flap(self, name):
        """A device goes down, which takes its routes, and is up again at once."""
        self.damaged.add(name)
        for is_down in (True, False) if name in self._watched else ():
            self._event(name, "device", lambda expected, is_down=is_down: is_down)

    def events(self, process, timeout):
        self._take(0.001)
        if self._died:
            self._died = False
            raise DataplaneEnded("the dataplane process ended")
        if self._poll is None:
            self._poll = self.engine.poll(process, timeout)
            self._poll.add_done_callback(lambda _: self.loop.wake_polls())
        if not self._poll.done():
            raise NothingYet
        poll, self._poll = self._poll, None
        return replace(poll.result(), ended_threads=self.ended_threads)

    def sweep_ports(self, keep, dry_run):
        return Outcome("")

    def flush(self):
        pass


class SavedInMemory(dict):
    """Stands in for `SavedRouters`."""

    def __init__(self):
        super().__init__()
        self.records = collections.defaultdict(dict).__getitem__

    def __bool__(self):
        return True

    def save(self, name, component, info):
        self[name] = component, info
        return True

    def remove(self, name):
        self.pop(name, None)

    def load(self, names):
        return [self[name] for name in names if name in self]
