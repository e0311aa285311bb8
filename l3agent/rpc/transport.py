"""Calls and notifications: how a call reaches its answer and how long it may take, and the agent's topics."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from oslo_context import context

from l3agent.errors import ServerError, ServerTimeout, Unknown
from l3agent.model.parsing import VersionedObject, parse_objects
from l3agent.model.values import Text, Value

L3_TOPIC = "q-l3-plugin"
# An answer leaves its method with this many times what it took.
_HEADROOM = 3
# neutron-lib has these too, in a module that imports all of its API definitions: a third of our start.
AGENT_TOPIC, NETWORK_TOPIC = "l3_agent", "q-agent-notifier-network-update"
# The arguments of a call or a cast.
Message = dict[str, Any]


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


class UnknownHost(ServerError):
    """No L3 agent has registered under this host's name."""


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
    """Put a request id on this thread's log lines and calls meanwhile."""
    if request_id:
        context.RequestContext(request_id=request_id, overwrite=True)
    try:
        yield
    finally:
        if request_id:
            context.RequestContext(overwrite=True)


class Endpoint:
    """RPC methods for oslo.messaging to call. Each function gets a message's context and arguments."""

    def __init__(
        self,
        version: str,
        methods: Mapping[str, Callable[[Any, Message], object]],
        namespace: str | None = None,
        threads: int = 1,
    ) -> None:
        """With one thread, messages are taken in their order."""
        self.version, self.namespace, self.threads = version, namespace, threads
        for name, method in methods.items():
            setattr(self, name, functools.partial(self._call, method))

    @staticmethod
    def _call(method: Callable[[Any, Message], object], context: Any, /, **arguments: Any) -> object:
        return method(context, arguments)


@dataclasses.dataclass(frozen=True)
class Cast:
    """A message that has a resource's whole new state, which a fetch might not find yet."""

    feature: str
    resource_id: str
    # It goes to the routers that refer to any of these.
    concerns: tuple[str, ...]
    content: Any


Reading = Callable[[dict[str, Any]], Iterable[str] | Cast]


@dataclasses.dataclass(frozen=True)
class Topic:
    """A topic that a feature listens on. Most messages only name routers to fetch, so they may be lost."""

    name: str
    version: str
    # By method: from a message's arguments to the ids of what has changed, or to its new state.
    methods: Mapping[str, Reading]
    # The server pushes a type of object only if some agent's heartbeat lists it.
    resource_versions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The server sends some of its messages before it has committed the change.
    may_be_early: bool = False
    # By method: from the context and the arguments of another agent's call to the answer.
    queries: Mapping[str, Callable[[Any, dict[str, Any]], object]] = dataclasses.field(default_factory=dict)


class _Pushed(Value, frozen=True):
    id: Text
    router_id: Text | None = None
    floatingip_id: Text | None = None


def _pushed_ids(arguments: dict[str, Any]) -> list[str]:
    pushed = parse_objects(arguments.get("resource_list"), _Pushed)
    return [item.router_id or item.floatingip_id or item.id for item in pushed]


def pushes_of(kind: type[VersionedObject], *, may_be_early: bool = False) -> Topic:
    """A pushed object stands for its router, or else its floating IP, or else itself."""
    name, version = kind.resource_type, kind.resource_version
    return Topic(f"neutron-vo-{name}-{version}", "1.1", {"push": _pushed_ids}, {name: version}, may_be_early)
