"""The statuses of a feature's resources."""

import functools
from typing import Any

from l3agent.agent.core.clock import Loop
from l3agent.agent.core.observer import Observer, Reconciled
from l3agent.agent.reports.status_sender import StatusSender
from l3agent.features.feature import Feature
from l3agent.model.namespace_id import NamespaceId
from l3agent.rpc.plugin_api import PluginApi
from l3agent.state.namespace import Absent


class FeatureReports(Observer):
    """For one feature. Each status is sent once after the start, and then whenever it changes."""

    def __init__(self, loop: Loop, api: PluginApi, feature: Feature[Any]) -> None:
        self._feature = feature
        self.sender = StatusSender(loop, f"{feature.name} statuses", functools.partial(feature.report, api))
        self._known: dict[NamespaceId, dict[str, str]] = {}

    def reconciled(self, done: Reconciled) -> None:
        name, component = done.job.name, done.component
        if isinstance(done.job, Absent):
            self._known.pop(name, None)
        elif component and not component.is_restored and self._feature.name in component.info.features:
            before = self._known.pop(name, {})
            if now := self._feature.statuses(component.info.features[self._feature.name], done.outcome):
                self._known[name] = now
                self.sender.put(
                    name.owner_id, {id_: new for id_, new in now.items() if before.get(id_) != new}
                )
