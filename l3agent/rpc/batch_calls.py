"""The calls that follow one batch's `sync_routers`. What several of its routers need is asked for once."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from l3agent.errors import L3AgentError, ServerUnreachable
from l3agent.model.objects import VersionedObject
from l3agent.rpc.plugin_api import PluginApi

T = TypeVar("T")
V = TypeVar("V", bound=VersionedObject)


class BatchCalls:
    def __init__(self, api: PluginApi, router_ids: list[str]) -> None:
        self.api, self.router_ids = api, router_ids
        self._answers: dict[Hashable, Any] = {}
        self._away: ServerUnreachable | None = None

    def once(self, key: Hashable, ask: Callable[[], T]) -> T:
        """The answer, or the error, of the batch's first `ask` with this key."""
        if key not in self._answers:
            try:
                # One timeout is enough to learn that the server has gone.
                self._answers[key] = self._away or ask()
            except L3AgentError as error:
                self._answers[key] = error
                self._away = error if isinstance(error, ServerUnreachable) else None
        if isinstance(self._answers[key], L3AgentError):
            raise self._answers[key]
        answer: T = self._answers[key]
        return answer

    def pull_all(self, kind: type[V], **filters: list[str]) -> tuple[V, ...]:
        return self.once((kind, str(filters)), lambda: self.api.pull_all(kind, **filters))

    def pull(self, kind: type[V], resource_id: str) -> V | None:
        return self.once((kind, resource_id), lambda: self.api.pull(kind, resource_id))
