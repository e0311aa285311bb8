"""Timeouts that grow for a slow server."""

from collections.abc import Callable
from typing import Any

from l3agent.errors import ServerTimeout
from l3agent.rpc.transport import Method, RpcTimeouts, Transport

# An answer leaves its method with this many times what it took.
_HEADROOM = 3


class BackingOffTransport:
    """Each timeout doubles its method's next one, up to `rpc_response_max_timeout`, as in neutron-lib.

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
