"""QoS: bandwidth limits on floating IPs and on a router's gateway address."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, field
from msgspec.structs import replace
from neutron_lib import constants

from l3agent.features.feature import Feature
from l3agent.model.components import ComponentType
from l3agent.model.objects import VersionedObject
from l3agent.model.parsing import MAX_PER_ROUTER
from l3agent.model.router import FloatingIP, Router
from l3agent.model.values import IP, Text, Value
from l3agent.routers.component import RouterComponent
from l3agent.rpc.batch_calls import BatchCalls
from l3agent.rpc.topics import pushes_of
from l3agent.state.namespace import Namespace
from l3agent.state.nat import MAX_BURST_BYTES, MAX_BYTES_PER_SECOND, Limit

Direction = Literal["ingress", "egress"]
_Rate = Annotated[int, Meta(ge=0, le=2**40)]

_BYTES_PER_KILOBIT = 125
_DIRECTIONS: tuple[Direction, ...] = ("ingress", "egress")


class QosRule(Value, frozen=True):
    kind: Text = field(default="", name="_kind")
    direction: Text | None = None
    max_kbps: _Rate | None = None
    max_burst_kbps: _Rate | None = None


class QosPolicy(VersionedObject, frozen=True):
    resource_type: ClassVar[str] = "QosPolicy"
    resource_version: ClassVar[str] = "1.10"

    id: Text
    rules: Annotated[tuple[QosRule, ...], Meta(max_length=MAX_PER_ROUTER)] = ()

    def limit(self, address: IP, direction: Direction) -> Limit | None:
        limits = (rule for rule in self.rules if rule.kind == "QosBandwidthLimitRule")
        rule = next((r for r in limits if (r.direction or constants.EGRESS_DIRECTION) == direction), None)
        if rule is None or not rule.max_kbps:
            return None
        rate = rule.max_kbps * _BYTES_PER_KILOBIT
        if rate > MAX_BYTES_PER_SECOND:
            # More than the kernel can count: people give such a rate to mean "no limit".
            return None
        extra_burst = (rule.max_burst_kbps or 0) * _BYTES_PER_KILOBIT - rate
        return Limit(address, direction, rate, min(max(extra_burst, 0), MAX_BURST_BYTES))


QosPolicies = tuple[QosPolicy, ...]


class QosFeature(Feature[QosPolicies]):
    name = "qos"
    extensions = ("fip_qos", "gateway_ip_qos")
    topics = (pushes_of(QosPolicy),)
    saved_as = QosPolicies

    def _policy_ids(self, floating_ips: Iterable[FloatingIP], router: Router | None) -> dict[IP, str]:
        """By address. With a router, its gateway's count too."""
        found = {}
        if "fip_qos" in self.host.extensions:
            found = {ip.floating_ip_address: ip.qos_policy_id for ip in floating_ips if ip.qos_policy_id}
        if "gateway_ip_qos" in self.host.extensions and router and router.gw_port:
            policy_id = router.external_gateway_info and router.external_gateway_info.qos_policy_id
            found |= {a.ip: policy_id for a in router.gw_port.addresses if policy_id and a.version == 4}
        return found

    def refers_to(self, router: Router, data: QosPolicies | None) -> list[str]:
        return sorted(set(self._policy_ids((*router.floating_ips, *router.forwarding_ips), router).values()))

    def fetch(
        self, calls: BatchCalls, router: Router, component: ComponentType, current: QosPolicies | None
    ) -> QosPolicies:
        return tuple(filter(None, (calls.pull(QosPolicy, id_) for id_ in self.refers_to(router, current))))

    def extend(self, wanted: Namespace, component: RouterComponent, data: QosPolicies | None) -> Namespace:
        router, translated = component.info.router, component.translated_floating_ips()
        if wanted.nat.gateway:
            policy_ids = self._policy_ids((*translated, *router.forwarding_ips), router)
        else:
            policy_ids = self._policy_ids(translated, None)
        if not policy_ids:
            return wanted
        policies = {policy.id: policy for policy in data or ()}
        limits = tuple(
            limit
            for address, policy_id in policy_ids.items()
            if policy_id in policies
            for direction in _DIRECTIONS
            if (limit := policies[policy_id].limit(address, direction))
        )
        return replace(wanted, nat=replace(wanted.nat, limits=None if data is None else limits))
