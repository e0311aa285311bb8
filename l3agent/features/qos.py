"""QoS: bandwidth and packet rate limits on floating IPs and on a router's gateway address."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field
from neutron_lib import constants

from l3agent.features.feature import Feature, Limit
from l3agent.model.components import ComponentType
from l3agent.model.parsing import MAX_PER_ROUTER, VersionedObject
from l3agent.model.router import FloatingIP, Router
from l3agent.model.values import IP, Resource, Text, Value
from l3agent.routers.component import RouterComponent
from l3agent.rpc.plugin_api import BatchCalls
from l3agent.rpc.transport import pushes_of
from l3agent.state.diagnostics import KernelNeed
from l3agent.state.feature_table import (
    MAX_BURST,
    MAX_BYTES_PER_SECOND,
    MAX_PACKETS_PER_SECOND,
    FilterChain,
    NamedSet,
    PacketRateLimit,
    RateLimit,
    TablePart,
)
from l3agent.state.namespace import Namespace
from l3agent.state.usage import Count

Direction = Literal["ingress", "egress"]
_Rate = Annotated[int, Meta(ge=0, le=2**40)]

_BYTES_PER_KILOBIT = 125
_BANDWIDTH, _PACKET_RATE = "QosBandwidthLimitRule", "QosPacketRateLimitRule"


class QosRule(Value, frozen=True):
    id: Text = ""
    kind: Text = field(default="", name="_kind")
    direction: Text | None = None
    max_kbps: _Rate | None = None
    max_burst_kbps: _Rate | None = None
    max_kpps: _Rate | None = None
    max_burst_kpps: _Rate | None = None

    @property
    def way(self) -> Direction:
        return "ingress" if self.direction == constants.INGRESS_DIRECTION else "egress"

    @property
    def amount(self) -> tuple[int, str]:
        return (self.max_kpps or 0, "kpps") if self.kind == _PACKET_RATE else (self.max_kbps or 0, "kbit/s")

    @property
    def why_invalid(self) -> str | None:
        if self.kind not in (_BANDWIDTH, _PACKET_RATE):
            return f"a router enforces only bandwidth and packet rate limits, and this is a {self.kind}"
        rate, unit = self.amount
        most = (
            MAX_PACKETS_PER_SECOND // 1000
            if self.kind == _PACKET_RATE
            else MAX_BYTES_PER_SECOND // _BYTES_PER_KILOBIT
        )
        # The kernel cannot count that much, and people give such a rate to mean this.
        return None if 0 < rate <= most else f"a rate of {rate} {unit} is taken as no limit"

    @property
    def resource(self) -> Resource:
        return Resource("QoS rule", self.id)

    def limit(self, address: IP) -> RateLimit | PacketRateLimit:
        """The kernel cannot change a limit, so another rate needs another name."""
        if self.kind == _PACKET_RATE:
            rate = self.amount[0] * 1000
            burst = min((self.max_burst_kpps or 0) * 1000 or rate, MAX_BURST)
            return PacketRateLimit(f"{self.way}_{address}_{rate}_{burst}_packets", rate, burst)
        rate = self.amount[0] * _BYTES_PER_KILOBIT
        burst = min(max((self.max_burst_kbps or 0) * _BYTES_PER_KILOBIT - rate, 0), MAX_BURST)
        return RateLimit(f"{self.way}_{address}_{rate}_{burst}", rate, burst)


class QosPolicy(VersionedObject, frozen=True):
    resource_type: ClassVar[str] = "QosPolicy"
    resource_version: ClassVar[str] = "1.10"

    id: Text
    rules: Annotated[tuple[QosRule, ...], Meta(max_length=MAX_PER_ROUTER)] = ()

    def enforced(self) -> Iterable[QosRule]:
        """The first of each kind and direction."""
        return {(r.kind, r.way): r for r in reversed(self.rules) if not r.why_invalid}.values()


QosPolicies = tuple[QosPolicy, ...]


def table_part(
    limit: RateLimit | PacketRateLimit,
    address: IP,
    direction: Direction,
    external: str,
    resource: Resource | None = None,
) -> TablePart:
    """One limit. It sees the public address: before destination NAT, and after source NAT."""
    kind = "_packet" if isinstance(limit, PacketRateLimit) else ""
    label, limits = f"{direction} limit of {address}", f"{direction}{kind}_limits"
    if direction == "ingress":
        rule = f"iifname {external} limit name ip daddr map @{limits} drop"
        chain = FilterChain(f"limit{kind}_ingress", (rule,), "prerouting", -165 - bool(kind))
    else:
        rule = f"oifname {external} limit name ip saddr map @{limits} drop"
        chain = FilterChain(f"limit{kind}_egress", (rule,), "postrouting", 110 - bool(kind))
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
        """The policy of each floating IP, and with a router that of its gateway, by address."""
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

    def _policies(
        self, wanted: Namespace, component: RouterComponent, data: QosPolicies | None
    ) -> dict[IP, QosPolicy | None]:
        """The policies of the addresses that this namespace translates. None if unknown."""
        router, translated = component.info.router, component.translated_floating_ips()
        if wanted.nat.gateway:
            policy_ids = self._policy_ids((*translated, *router.forwarding_ips), router)
        else:
            policy_ids = self._policy_ids(translated, None)
        known = {policy.id: policy for policy in data or ()}
        return {address: known.get(policy_id) for address, policy_id in policy_ids.items()}

    def extend(self, wanted: Namespace, component: RouterComponent, data: QosPolicies | None) -> Namespace:
        policies = self._policies(wanted, component, data)
        if not policies or not (external := wanted.nat.external_devices):
            return wanted
        parts = (
            table_part(rule.limit(address), address, rule.way, external, rule.resource)
            for address, policy in policies.items()
            if policy
            for rule in policy.enforced()
        )
        rules = (
            rule for policy in {p.id: p for p in policies.values() if p}.values() for rule in policy.rules
        )
        wanted = wanted.leaving_out(
            rule.resource.left_out(why) for rule in rules if (why := rule.why_invalid)
        )
        return wanted.with_table(self.name, parts, provisional=data is None)

    def advice(self, router: Router, data: QosPolicies) -> Iterator[str]:
        for rule in (rule for policy in data for rule in policy.enforced() if rule.kind == _PACKET_RATE):
            yield f"QoS rule {rule.id} limits packets to {rule.max_kpps} kpps, which the stock agent ignores"

    def show(
        self,
        wanted: Namespace,
        component: RouterComponent,
        data: QosPolicies | None,
        counters: Mapping[str, Count],
    ) -> dict[str, Any]:
        policies = (
            (address, policy) for address, policy in self._policies(wanted, component, data).items() if policy
        )
        return {
            "limits": [
                Limit(a, rule.way, *rule.amount) for a, policy in policies for rule in policy.enforced()
            ]
        }

    def kernel_needs(self) -> Iterator[KernelNeed]:
        yield KernelNeed.of_rule(
            "rate limits", 'limit name "a_limit" drop', "nft_limit", RateLimit("a_limit", 1000)
        )
