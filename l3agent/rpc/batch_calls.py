"""The calls that follow one batch's `sync_routers`. What several of its routers need is asked for once."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from l3agent.errors import L3AgentError, ServerUnreachable
from l3agent.model.objects import VersionedObject
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.transport import Method

T = TypeVar("T")
V = TypeVar("V", bound=VersionedObject)

# By topic, the error of a call that got no answer.
SilentTopics = Mapping[str, ServerUnreachable]


class BatchCalls:
    """It is also the transport of its `api`, which calls no topic again that has been silent once."""

    def __init__(self, api: PluginApi, router_ids: list[str], silent: SilentTopics | None = None) -> None:
        self.api, self.router_ids = PluginApi(self, api.host), router_ids
        self._transport = api.transport
        self._answers: dict[Hashable, Any] = {}
        self._silent = dict(silent or {})
        # For each topic that was called: why it gave no answer, or None if it gave one.
        self.topics: dict[str, ServerUnreachable | None] = {}
        # The topics that were needed, whether or not they were called.
        self.needed: set[str] = set()

    def call(self, method: Method, arguments: dict[str, Any], timeout: float | None = None) -> Any:
        # One agent's silence says nothing of the others on its topic.
        if method.is_for_agents:
            return self._transport.call(method, arguments, timeout)
        self.needed.add(method.topic)
        if error := self._silent.get(method.topic):
            raise type(error)(str(error))
        self.topics[method.topic] = None
        try:
            return self._transport.call(method, arguments, timeout)
        except ServerUnreachable as error:
            self.topics[method.topic] = self._silent[method.topic] = error
            raise

    def once(self, key: Hashable, ask: Callable[[], T]) -> T:
        """The answer, or the error, of the batch's first `ask` with this key."""
        if key not in self._answers:
            try:
                self._answers[key] = ask()
            except L3AgentError as error:
                self._answers[key] = error
        if isinstance(self._answers[key], L3AgentError):
            raise self._answers[key]
        answer: T = self._answers[key]
        return answer

    def pull_all(self, kind: type[V], **filters: list[str]) -> tuple[V, ...]:
        return self.once((kind, str(filters)), lambda: self.api.pull_all(kind, **filters))

    def pull(self, kind: type[V], resource_id: str) -> V | None:
        return self.once((kind, resource_id), lambda: self.api.pull(kind, resource_id))
