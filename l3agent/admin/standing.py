"""Whether the server may give this host routers: a drain closes the host, and an operator can disable it."""

import json
import logging
from collections.abc import Container
from concurrent.futures import Future

from neutron_lib import constants

from l3agent.admin.status import AgentView
from l3agent.agent.saved_routers import FeatureRecords
from l3agent.agent.tracker import Contact, Observer
from l3agent.errors import L3AgentError, one_line
from l3agent.model import agent_modes, drain_report
from l3agent.model.parsing import AgentObject
from l3agent.model.values import Uuid

LOG = logging.getLogger(__name__)
_RECORD, _FORMAT = "host", 1
_SERVER_TIMEOUT = 5


class Standing(Observer):
    """The host's mark of a drain, which outlasts a reboot, and whether its agent is disabled."""

    def __init__(self, view: AgentView, drained_members: Container[str]) -> None:
        self._view, self._drained_members = view, drained_members
        self._records = FeatureRecords(view.settings.state_path, "drain")
        self._admitted: str | None = None
        self._questions, self._has_reopened = 0, False
        self.drained = _RECORD in self._records and agent_modes.takes_scheduled(view.settings.host.mode)
        # None while the server has not said.
        self.disabled: bool | None = None

    def start(self) -> None:
        """Call this on the loop before the first heartbeat, which would otherwise open the host."""
        self._view.agent.observers.append(self)
        self._view.agent.heartbeat.more_configurations = self._report

    def _report(self) -> dict[str, object]:
        slots = self._view.agent.tracker.routers.values()
        members = {
            s.name.owner_id: s.name in self._drained_members for s in slots if s.wanted and s.wanted.vrrp
        }
        return drain_report.write(self.drained, self._admitted, members)

    def contact_made(self, contact: Contact) -> None:
        self._sync_if_reopened()
        self.agent_updated()

    def agent_updated(self) -> None:
        def ask() -> bool | None:
            found = api.pull_all(AgentObject, host=[api.host], agent_type=[constants.AGENT_TYPE_L3])
            return not found[0].admin_state_up if found else None

        def answered(disabled: bool | None) -> None:
            if question == self._questions:
                self.disabled = disabled

        api, question = self._view.agent.api, self._questions + 1
        self._questions = question
        self._view.loop.submit(ask, answered, lambda error: answered(None))

    def set_host_drained(self, drained: bool, admitted: Uuid | None) -> list[str]:
        """Close the host to new routers, but for `admitted`, or open it. Returns what could not be done."""
        notes = []
        if not drained:
            del self._records[_RECORD]
        elif _RECORD not in self._records:
            self._records[_RECORD] = json.dumps({"format": _FORMAT})
        if (_RECORD in self._records) != drained:
            state_path = self._view.settings.state_path
            notes.append(
                f"the agent cannot write to {state_path}, so its restart would undo this for the host"
            )
        try:
            self._view.loop.ask(lambda: self._change(drained, admitted)).result(_SERVER_TIMEOUT)
        except (TimeoutError, L3AgentError) as error:
            cause = (
                one_line(error) if isinstance(error, L3AgentError) else f"no answer in {_SERVER_TIMEOUT} s"
            )
            risk = "may schedule new routers here" if drained else "may schedule no routers here"
            notes.append(f"the server {risk} until the agent reaches it ({cause})")
        return notes

    def _change(self, drained: bool, admitted: str | None) -> Future[None]:
        if drained != self.drained:
            LOG.info("This host takes %s", "no new routers" if drained else "new routers again")
            self._has_reopened = not drained
        self.drained, self._admitted = drained, admitted
        told = self._view.agent.heartbeat.beat()
        told.add_done_callback(lambda _: None if told.exception() else self._sync_if_reopened())
        return told

    def _sync_if_reopened(self) -> None:
        """A full sync has the server give this host its member of each HA router that was made meanwhile."""
        if self._has_reopened:
            self._has_reopened = False
            self._view.agent.sync.request_full()
