"""QoS: bandwidth limits on floating IPs and on a router's gateway address."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

from msgspec import Meta, field
from neutron_lib import constants

from l3agent.features.feature import Feature
from l3agent.model.components import ComponentType
from l3agent.model.left_out import Resource
from l3agent.model.objects import VersionedObject
from l3agent.model.parsing import MAX_PER_ROUTER
from l3agent.model.router import FloatingIP, Router
from l3agent.model.values import IP, Text, Value
from l3agent.routers.component import RouterComponent
from l3agent.rpc.batch_calls import BatchCalls
from l3agent.rpc.topics import pushes_of
from l3agent.state.feature_table import (
    MAX_BURST_BYTES,
    MAX_BYTES_PER_SECOND,
    FilterChain,
    NamedSet,
    RateLimit,
    TablePart,
)
from l3agent.state.namespace import Namespace

Direction = Literal["ingress", "egress"]
_Rate = Annotated[int, Meta(ge=0, le=2**40)]

_BYTES_PER_KILOBIT = 125
_DIRECTIONS: tuple[Direction, ...] = ("ingress", "egress")


class QosRule(Value, frozen=True):
    id: Text = ""
    kind: Text = field(default="", name="_kind")
    direction: Text | None = None
    max_kbps: _Rate | None = None
    max_burst_kbps: _Rate | None = None

    @property
    def objection(self) -> str | None:
        if self.kind != "QosBandwidthLimitRule":
            return f"a router enforces only bandwidth limits, and this is a {self.kind}"
        if not self.max_kbps or self.max_kbps * _BYTES_PER_KILOBIT > MAX_BYTES_PER_SECOND:
            # The kernel cannot count that much, and people give such a rate to mean this.
            return f"a rate of {self.max_kbps or 0} kbit/s is taken as no limit"
        return None

    @property
    def resource(self) -> Resource:
        return Resource("QoS rule", self.id)


class QosPolicy(VersionedObject, frozen=True):
    resource_type: ClassVar[str] = "QosPolicy"
    resource_version: ClassVar[str] = "1.10"

    id: Text
    rules: Annotated[tuple[QosRule, ...], Meta(max_length=MAX_PER_ROUTER)] = ()

    def rule_for(self, direction: Direction) -> QosRule | None:
        usable = (rule for rule in self.rules if not rule.objection)
        return next((r for r in usable if (r.direction or constants.EGRESS_DIRECTION) == direction), None)

    def limit(self, address: IP, direction: Direction) -> RateLimit | None:
        rule = self.rule_for(direction)
        if rule is None or not rule.max_kbps:
            return None
        rate = rule.max_kbps * _BYTES_PER_KILOBIT
        burst = min(max((rule.max_burst_kbps or 0) * _BYTES_PER_KILOBIT - rate, 0), MAX_BURST_BYTES)
        # The kernel cannot change a limit, so another rate needs another name.
        return RateLimit(f"{direction}_{address}_{rate}_{burst}", rate, burst)


QosPolicies = tuple[QosPolicy, ...]


def table_part(
    limit: RateLimit, address: IP, direction: Direction, external: str, resource: Resource | None = None
) -> TablePart:
    """The limit sees the public address: before the destination is translated, and after the source is."""
    label, limits = f"{direction} limit of {address}", f"{direction}_limits"
    if direction == "ingress":
        rule = f"iifname {external} limit name ip daddr map @{limits} drop"
        chain = FilterChain("limit_ingress", (rule,), "prerouting", -165)
    else:
        rule = f"oifname {external} limit name ip saddr map @{limits} drop"
        chain = FilterChain("limit_egress", (rule,), "postrouting", 110)
    return TablePart(
        label,
        (chain,),
        (NamedSet(limits, "ipv4_addr : limit", ((str(address), f'"{limit.name}"'),)),),
        (limit,),
        resource,
    )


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
        if not policy_ids or not (external := wanted.nat.external_devices):
            return wanted
        policies = {policy.id: policy for policy in data or ()}
        parts = (
            table_part(limit, address, direction, external, rule.resource)
            for address, policy_id in policy_ids.items()
            if policy_id in policies
            for direction in _DIRECTIONS
            if (rule := policies[policy_id].rule_for(direction))
            and (limit := policies[policy_id].limit(address, direction))
        )
        rules = (
            rule for id_, policy in policies.items() if id_ in policy_ids.values() for rule in policy.rules
        )
        wanted = wanted.leaving_out(rule.resource.left_out(why) for rule in rules if (why := rule.objection))
        return wanted.with_table(self.name, parts, provisional=data is None)
