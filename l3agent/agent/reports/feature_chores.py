"""Has a feature look after what concerns no router in particular."""

from typing import Any

from l3agent.agent.core.clock import Loop
from l3agent.agent.core.pacing import Retries
from l3agent.features.feature import Feature
from l3agent.rpc.plugin_api import PluginApi


class FeatureChores:
    def __init__(self, loop: Loop, api: PluginApi, feature: Feature[Any], interval: float) -> None:
        """With an `interval` of 0 it is done once."""
        self._loop, self._api, self._feature, self._interval = loop, api, feature, interval
        self._retries = Retries(loop, f"Tending the {feature.name}", self.start, longest=600)

    def start(self) -> None:
        self._loop.submit(lambda: self._feature.tend(self._api), self._done, self._retries.failed)

    def _done(self, _: None) -> None:
        self._retries.succeeded()
        if self._interval:
            self._retries.timer.start(self._interval)
