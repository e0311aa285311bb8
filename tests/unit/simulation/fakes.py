"""A host and a line to the server that can be slow and fail."""

import collections

from msgspec.structs import replace

from l3agent.errors import DataplaneEnded, ServerTimeout
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.dataplane import Events, Maintenance, Survey
from l3agent.state.namespace import Absent
from l3agent.state.outcome import Difference, Failure, Outcome
from l3agent.state.tunnels import TunnelState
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


def amended(wanted, amendment):
    def more(layout, added):
        kept = tuple(entry for entry in layout.neighbours if entry not in amendment.dropped)
        lists = {
            name: getattr(layout, name) + getattr(added, name) for name in ("addresses", "routes", "rules")
        }
        return replace(layout, neighbours=kept + added.neighbours, **lists)

    link, share = wanted.fip_link, amendment.fip_link
    if share:
        link = replace(
            link, layout=more(link.layout, share.layout), announced=link.announced + share.announced
        )
    nat = replace(wanted.nat, floating=wanted.nat.floating + amendment.floating)
    return replace(wanted, layout=more(wanted.layout, amendment.added), nat=nat, fip_link=link)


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
    is_unknown = job.tunnels is None or any(tunnel.ike.key is None for tunnel in job.tunnels)
    return replace(job, tables=tables, tunnels=present.tunnels if is_unknown else job.tunnels)


class FakeHost:
    """Implements `Dataplane`. A namespace is the wanted state that it was last given."""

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
        self.amendments = []
        self.busy_until = 0
        self.ended_threads = ()
        self.restart(loop)

    def restart(self, loop):
        """A new process, which watches a namespace only from its first pass."""
        self.loop, self._watched = loop, set()
        self._role_news, self._dirty, self._in_pass = {}, {}, {}
        # By namespace: the job, and its outcome once it has one.
        self._pending, self._finished = {}, []
        self._died = False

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

    def reconcile(self, jobs, dry_run, patience):
        began = self.loop.now() if self.loop else 0
        self._take(self.duration(jobs))
        self.busy_until = max(self.busy_until, end := self.loop.now() if self.loop else 0)
        for job in jobs:
            assert self._in_pass.get(job.name, 0) <= began, f"two passes overlap in {job.name}"
            self._in_pass[job.name] = end
            self.passes.append((began, job))
        fips_first = sorted(jobs, key=lambda job: 1 if not job.name.is_fip else 2 * isinstance(job, Absent))
        outcomes = {job.name: self._begin(job, patience) for job in fips_first}
        return [outcomes[job.name] for job in jobs]

    def amend(self, amendments):
        self._take(0.002)
        return list(map(self._amend, amendments))

    def _amend(self, amendment):
        name = amendment.name
        if name not in self._watched or name in self.damaged or name in self._pending:
            return Outcome(name, failures=(Failure("it may have changed"),))
        self.amendments.append(amendment)
        self.busy_until = max(self.busy_until, self.loop.now())
        self.namespaces[name] = amended(self.namespaces[name], amendment)
        return Outcome(name, (Difference("add", "route", "what is new"),))

    def _begin(self, job, patience):
        process = self._pending

        def finish():
            if process is not self._pending:
                return
            self._pending[job.name] = job, self._pass(job)
            self._finished.append(job.name)
            self.loop.wake_polls()

        if job.name in self._pending:
            earlier, outcome = self._pending[job.name]
            if outcome is None:
                return Outcome(job.name, pending=True)
            del self._pending[job.name]
            if earlier == job and job.name not in self.damaged:
                return outcome
        if patience is None or (wait := self.wait(job)) <= patience:
            return self._pass(job)
        self._pending[job.name] = job, None
        self.busy_until = max(self.busy_until, self.loop.now() + wait)
        self.loop.after(wait, finish)
        return Outcome(job.name, pending=True)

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
        elif name not in self.roles or name not in self._watched:
            self._watched.add(name)
            self.set_role(name, self.roles.get(name, False))
        self._watched.add(name)
        tunnels = None if job.tunnels is None else {tunnel.id: TunnelState() for tunnel in job.tunnels}
        return Outcome(name, tuple(changes), failures, primary=self.roles.get(name), tunnels=tunnels)

    def _remove(self, name):
        if self._users(name):
            return Outcome(name, in_use=True)
        for collection in (self.roles, self._role_news, self._dirty):
            collection.pop(name, None)
        self._watched.discard(name)
        self.damaged.discard(name)
        return Outcome(
            name, (Difference("remove", "namespace", name),) if self.namespaces.pop(name, None) else ()
        )

    def set_role(self, name, primary):
        self.roles[name] = primary
        if self.loop and name in self._watched:
            self._role_news[NamespaceId(name)] = primary
            self.loop.wake_polls()

    def damage(self, name, program="ip"):
        self.damaged.add(name)
        if name in self._watched:
            self._dirty[NamespaceId(name)] = program
            self.loop.wake_polls()

    def events(self, cursor, timeout):
        self._take(0.001)
        if self._died:
            self._died = False
            raise DataplaneEnded("the dataplane process ended")
        if not (self._role_news or self._dirty or self._finished):
            raise NothingYet
        news = Events(cursor + 1, self._role_news, self._dirty, tuple(self._finished))
        self._role_news, self._dirty, self._finished = {}, {}, []
        return news

    def logged_packets(self, timeout):
        raise NothingYet

    nat_events = logged_packets

    def maintain(self):
        self._take(0)
        return Maintenance(ended_threads=self.ended_threads)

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
