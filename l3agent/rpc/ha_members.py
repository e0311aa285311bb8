"""The calls by which `l3agent rebalance` asks network hosts' agents to move HA routers."""

from l3agent.model.parsing import parse, plain
from l3agent.model.values import Label, Text, Uuid, Value
from l3agent.rpc.transport import Method, Transport
from l3agent.state.handover import Peer, Rejection

# A topic of its own, because a handover would hold up the notifications.
TOPIC, VERSION = "l3agent_ha", "1.0"
_LISTING_SECONDS, _HANDOVER_SECONDS = 10, 60


class HaMemberInfo(Value, frozen=True):
    router_id: Uuid
    name: Label | None
    # As in `l3agent status`.
    ha_state: Text
    port: Peer


class AgentApi:
    def __init__(self, transport: Transport, host: str) -> None:
        self._transport, self._host = transport, host

    def _call(self, name: str, timeout: float, **arguments: object) -> object:
        return self._transport.call(
            Method(name, VERSION, TOPIC, server=self._host), plain(arguments), timeout
        )

    def members(self) -> list[HaMemberInfo]:
        reply = self._call("list_members", _LISTING_SECONDS)
        return parse(reply, list[HaMemberInfo], f"the HA routers of {self._host}")

    def hand_over(self, successors: dict[str, Peer]) -> dict[str, Rejection]:
        """Both are by router id."""
        reply = self._call("hand_over", _HANDOVER_SECONDS, successors=successors)
        return parse(reply, dict[str, Rejection], f"the answer of {self._host}")
