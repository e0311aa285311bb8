"""How a call reaches an answer: over the broker, or from saved replies."""

from typing import Any, NamedTuple, Protocol

from l3agent.errors import ServerError, Unknown

L3_TOPIC = "q-l3-plugin"


class Method(NamedTuple):
    name: str
    version: str = "1.0"
    topic: str = L3_TOPIC
    namespace: str | None = None
    # One host among those that listen on the topic.
    server: str | None = None
    # It is cast to all that listen on the topic, and has no answer.
    fanout: bool = False

    @property
    def is_for_agents(self) -> bool:
        return self.fanout or self.server is not None


class RpcTimeouts(NamedTuple):
    """`rpc_response_timeout` and `rpc_response_max_timeout`."""

    first: float
    longest: float


class Unsupported(ServerError):
    """The server does not have this method."""


class NotSaved(Unknown):
    """The saved replies do not say."""


class Transport(Protocol):
    def call(self, method: Method, arguments: dict[str, Any], timeout: float | None = None) -> Any:
        """Raises ServerError, ServerUnreachable or NotSaved."""
