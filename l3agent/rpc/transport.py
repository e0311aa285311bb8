"""How a call reaches an answer, over the broker or from saved replies, and how long it may take."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from oslo_context import context

from l3agent.errors import ServerError, ServerTimeout, Unknown

L3_TOPIC = "q-l3-plugin"
# An answer leaves its method with this many times what it took.
_HEADROOM = 3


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


class BackingOffTransport:
    """Timeouts that grow for a slow server.

    Each timeout doubles its method's next one, up to `rpc_response_max_timeout`, as in neutron-lib.

    Here it also comes down again with quick answers. Otherwise, after one outage, each lost message would
    cost ten minutes. Any thread may call.
    """

    def __init__(self, transport: Transport, timeouts: RpcTimeouts, now: Callable[[], float]) -> None:
        self._transport, self._now = transport, now
        self._base, self._longest = timeouts
        self._timeouts: dict[Method, float] = {}

    def call(self, method: Method, arguments: dict[str, Any], timeout: float | None = None) -> Any:
        """`timeout` is the least that a call to the server gets. Another agent gets just that."""
        if method.is_for_agents:
            return self._transport.call(method, arguments, timeout)
        current, began = self._timeouts.get(method, self._base), self._now()
        try:
            reply = self._transport.call(method, arguments, min(max(current, timeout or 0), self._longest))
        except ServerTimeout:
            self._timeouts[method] = max(min(2 * current, self._longest), self._timeouts.get(method, 0))
            raise
        self._timeouts[method] = max(self._base, min(_HEADROOM * (self._now() - began), current))
        return reply


@contextlib.contextmanager
def carrying(request_id: str | None) -> Iterator[None]:
    """This thread's log lines and calls bear the id meanwhile."""
    if request_id:
        context.RequestContext(request_id=request_id, overwrite=True)
    try:
        yield
    finally:
        if request_id:
            context.RequestContext(overwrite=True)
