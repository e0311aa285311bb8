"""What the server tells the agent. Every classic message becomes one of the per-component ones."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

# neutron-lib has these too, in a module that imports all of its API definitions: a third of our start.
AGENT_TOPIC, NETWORK_TOPIC = "l3_agent", "q-agent-notifier-network-update"
# The arguments of a call or a cast.
Message = dict[str, Any]


class Endpoint:
    """RPC methods for oslo.messaging to call. Each function gets a message's context and its arguments."""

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
