"""The statuses of a feature's resources."""

import functools
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from l3agent.agent.core.observer import Observer, Reconciled
from l3agent.agent.reports.status_sender import StatusSender
from l3agent.features.feature import Feature, ServiceRow
from l3agent.loop import Loop
from l3agent.rpc.plugin_api import PluginApi
from l3agent.state.namespace import Absent

LOG = logging.getLogger(__name__)


class _Last(NamedTuple):
    data: object = None
    statuses: Mapping[str, Any] = {}
    rows: tuple[ServiceRow, ...] = ()


class FeatureReports(Observer):
    """For one feature. A status is sent when it changes, and when the server is seen to have another."""

    def __init__(self, loop: Loop, api: PluginApi, feature: Feature[Any]) -> None:
        self._feature = feature
        self.sender = StatusSender(loop, f"{feature.name} statuses", functools.partial(feature.report, api))
        self._last: dict[str, _Last] = {}

    def rows(self, name: str) -> tuple[ServiceRow, ...]:
        return self._last.get(name, _Last()).rows

    def reconciled(self, done: Reconciled) -> None:
        name, component, feature = done.job.name, done.component, self._feature
        if isinstance(done.job, Absent):
            self._last.pop(name, None)
        elif component and not component.is_restored and feature.name in component.info.features:
            data, last = component.info.features[feature.name], self._last.pop(name, _Last())
            # For a status it is all one whether the decision left something out, or the kernel did.
            outcome = replace(done.outcome, refused=(*done.job.left_out, *done.outcome.refused))
            now, rows = feature.statuses(data, outcome), tuple(feature.describe(data, outcome))
            for row in rows:
                if row.reason and not row.is_passing and row not in last.rows:
                    LOG.warning("The %s %s of %s is %s: %s", row.kind, row.id, name, row.status, row.reason)
            if now or rows:
                self._last[name] = _Last(data, now, rows)
            self.sender.put(name.owner_id, self._news(data, last, now))

    def _news(self, data: object, last: _Last, now: Mapping[str, Any]) -> dict[str, Any]:
        # What the server had is outdated once we have answered it.
        is_fresh = data is not last.data
        stored = self._feature.statuses_on_server(data) if is_fresh else {}
        news = {
            id_: status
            for id_, status in now.items()
            if last.statuses.get(id_, stored.get(id_)) != status or stored.get(id_, status) != status
        }
        if is_fresh and (gone := self._feature.status_when_gone):
            news |= dict.fromkeys(last.statuses.keys() - stored.keys(), gone)
        return news
