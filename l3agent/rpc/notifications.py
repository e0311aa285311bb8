"""The topics that the agent listens on, and how a feature says what it listens to."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from l3agent.model.parsing import VersionedObject, parse_objects
from l3agent.model.values import Text, Value

# neutron-lib has these too, in a module that imports all of its API definitions: a third of our start.
AGENT_TOPIC, NETWORK_TOPIC = "l3_agent", "q-agent-notifier-network-update"
# The arguments of a call or a cast.
Message = dict[str, Any]


class Endpoint:
    """What the server tells the agent. Every classic message becomes one of the per-component ones.

    RPC methods for oslo.messaging to call. Each function gets a message's context and its arguments.
    """

    def __init__(
        self,
        version: str,
        methods: Mapping[str, Callable[[Any, Message], object]],
        namespace: str | None = None,
    ) -> None:
        self.version, self.namespace = version, namespace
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
    """Most messages only say which routers to fetch again, so their order and their loss do not matter."""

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
