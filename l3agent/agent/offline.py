"""One pass from saved replies to the host, through the same parts as the running agent."""

import dataclasses
import threading

from l3agent.agent.events import Observer, Work
from l3agent.agent.fetch_queue import FetchQueue, Key, Request, Ticket
from l3agent.agent.fetcher import Fetcher
from l3agent.agent.housekeeping import wanted_devices
from l3agent.agent.intake import Intake
from l3agent.agent.pacing import Priority
from l3agent.agent.programmer import Programmer
from l3agent.agent.tracker import Tracker
from l3agent.errors import MalformedInput, one_line
from l3agent.model.router import parse_router_id
from l3agent.model.router_info import HostSettings, Side
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.transport import NotSaved, Transport
from l3agent.state.dataplane import Dataplane, Outcome
from l3agent.state.names import device_name, owner_id


@dataclasses.dataclass
class Report(Observer):
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    # What is wrong with the input.
    errors: list[str] = dataclasses.field(default_factory=list)
    # What the input does not say, and so was left as it is.
    unknown: list[str] = dataclasses.field(default_factory=list)

    def programmed(self, work: Work, outcome: Outcome, seconds: float) -> None:
        self.outcomes.append(outcome)

    @property
    def failed(self) -> bool:
        return bool(self.errors) or any(outcome.errors for outcome in self.outcomes)

    @property
    def differs(self) -> bool:
        return any(outcome.changes for outcome in self.outcomes)


def _listed_ids(routers: list[object], report: Report) -> list[str]:
    ids = []
    for raw in routers:
        try:
            ids.append(parse_router_id(raw))
        except MalformedInput as error:
            report.errors.append(one_line(error))
    return ids


def converge(
    transport: Transport,
    routers: list[object],
    host: HostSettings,
    dataplane: Dataplane,
    *,
    prune: bool,
    dry_run: bool,
) -> Report:
    """`routers` are those that the replies list. Others on the host are removed only with `prune`."""
    report, tracker, lock = Report(), Tracker(host), threading.Condition()
    server = PluginApi(transport, host.name)
    server.detect_plugin()
    listed = _listed_ids(routers, report)
    survey = dataplane.survey()
    tracker.adopt_links(survey)
    covered = set(listed)
    strays = tracker.found(name for name in survey.namespaces if prune or owner_id(name) in covered)
    keys = [*(Key(router_id, side) for router_id in listed for side in Side), *strays]

    fetcher = Fetcher(server, tracker, lock, base_timeout=0)
    ticket = Ticket(1, dict.fromkeys(keys, Request(Priority.SYNC, deep=True)))
    if keys:
        fetched = fetcher.fetch(ticket)
        if report.errors:
            # The router without an id might be any of those that seem to be absent.
            fetched.answers = {
                key: answer for key, answer in fetched.answers.items() if key.router_id in covered
            }
        with lock:
            Intake(tracker, FetchQueue(1), fetcher, lock, (), keep_raw=False).accept(ticket, fetched)
        for error in (error for errors in fetched.failures.values() for error in errors):
            (report.unknown if isinstance(error, NotSaved) else report.errors).append(one_line(error))

    programmer = Programmer(tracker, dataplane, lock, [report], None)
    programmer.inherited.update(survey.namespaces)
    programmer.presumed_gone = tuple(
        device_name("fpr", owner_id(name))
        for name, slot in tracker.routers.items()
        if name.startswith("qrouter-") and not slot.unanswered
    )
    if prune:
        tracker.wake_unused_floating()
    while programmer.step(dry_run=dry_run):
        pass
    report.errors += [slot.decision_error for slot in tracker.slots() if slot.decision_error]
    if prune and not report.errors:
        report.outcomes.append(dataplane.sweep_ports(wanted_devices(tracker), dry_run))
    if not dry_run:
        dataplane.flush()
    report.errors, report.unknown = list(dict.fromkeys(report.errors)), list(dict.fromkeys(report.unknown))
    return report
