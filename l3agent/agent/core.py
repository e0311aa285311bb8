"""The state that the agent's parts share."""

from collections.abc import Sequence
from typing import Any

from l3agent.agent.fetch_queue import FetchQueue
from l3agent.agent.tracker import DueSlots, Observer, Tracker
from l3agent.config.settings import AgentSettings
from l3agent.features.feature import Feature
from l3agent.loop import Loop
from l3agent.rpc.plugin_api import PluginApi


class Core:
    """What every part of the agent needs. Only the loop may use it."""

    def __init__(
        self,
        loop: Loop,
        api: PluginApi,
        settings: AgentSettings,
        features: Sequence[Feature[Any]],
        rpc_timeout: float,
    ) -> None:
        self.loop, self.api, self.settings = loop, api, settings
        self.features, self.rpc_timeout = features, rpc_timeout
        self.due = DueSlots(loop)
        self.tracker = Tracker(settings.host, self.due)
        self.queue = FetchQueue(loop, self.tracker, settings.sync_batch_size)
        self.observers: list[Observer] = []
        # Whether the server runs our plugin. None until it has answered.
        self.has_plugin: bool | None = None


class Part(Observer):
    """The base of the agent's parts. Each joins the observers as it is made."""

    def __init__(self, core: Core) -> None:
        self._core, self._loop, self._api = core, core.loop, core.api
        self._tracker, self._due, self._queue = core.tracker, core.due, core.queue
        core.observers.append(self)
