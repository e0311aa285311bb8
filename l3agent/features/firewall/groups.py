"""Firewall groups, as neutron-fwaas describes them."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, field
from msgspec.structs import replace
from neutron_lib import constants

from l3agent.config.settings import Settings, option
from l3agent.errors import MalformedInput
from l3agent.model.parsing import MAX_NEIGHBOURS, parse, parse_list
from l3agent.model.values import Cidr, Label, Resource, Text, Uuid, Value, Version, read_cidr
from l3agent.state.usage import LiveConnection

# In each direction.
MAX_RULES = 5000
NAME = "firewall"

Action = Literal["allow", "deny", "reject"]
Direction = Literal["ingress", "egress"]
PortRange = tuple[int, int]

_RANGE = re.compile(r"([0-9]{1,5})(?::([0-9]{1,5}))?")
_ID = re.compile(r"[0-9a-f-]{36}")
_WITH_PORTS = (constants.PROTO_NUM_TCP, constants.PROTO_NUM_UDP)


Verdicts = Literal["stock", "full"]


class FirewallSettings(Settings):
    enabled: bool = option("fwaas", True, "If this is set to false, the extension fwaas_v2 does nothing.")
    driver: str = option("fwaas", "", "The stock driver. Any other than iptables_v2 stops start-up.")
    verdicts: Verdicts = option(
        "l3agent",
        "full",
        "How far fwaas_v2 goes. Give all hosts the same value.",
        name="firewall_verdicts",
        choices=[
            ("stock", "DVR routers are not filtered, and between two filtered ports one allow is enough."),
            ("full", "Every router is filtered, and between two filtered ports both must allow."),
        ],
    )


class Rule(Value, frozen=True):
    """One rule of a policy. A field that is None matches anything."""

    action: Action
    version: Version
    protocol: int | None = None
    source: Cidr | None = None
    destination: Cidr | None = None
    source_ports: PortRange | None = None
    destination_ports: PortRange | None = None
    # The files of earlier releases lack these. The position counts from 1, and counts disabled rules too.
    id: Text | None = None
    name: Label | None = None
    position: int | None = None

    def matches(self, connection: LiveConnection) -> bool:
        ends = (self.source, connection.source), (self.destination, connection.destination)
        ports = (
            (self.source_ports, connection.source_port),
            (self.destination_ports, connection.destination_port),
        )
        return (
            self.version == connection.source.version
            and self.protocol in (None, connection.protocol)
            and all(prefix is None or prefix.holds(address) for prefix, address in ends)
            and all(span is None or span[0] <= port <= span[1] for span, port in ports)
        )


class Group(Value, frozen=True):
    id: Uuid
    name: Label | None
    project_id: Text | None
    admin_state_up: bool
    # The server's.
    status: Text
    # Within `Firewalls`, only those of that router.
    ports: tuple[Text, ...]
    has_ports: bool
    ingress: tuple[Rule, ...] = ()
    egress: tuple[Rule, ...] = ()
    # Why its rules cannot be installed.
    why_invalid: str | None = field(default=None, name="objection")
    # None if it has no such policy, and "" if that is not known. No reply has a policy's name.
    ingress_policy_id: Text | None = ""
    egress_policy_id: Text | None = ""

    @property
    def resource(self) -> Resource:
        return Resource("firewall group", self.id)

    @property
    def is_closed(self) -> bool:
        return not self.admin_state_up or self.why_invalid is not None

    def rules(self, direction: Direction) -> tuple[Rule, ...]:
        return self.ingress if direction == "ingress" else self.egress

    def policy_id(self, direction: Direction) -> str | None:
        return self.ingress_policy_id if direction == "ingress" else self.egress_policy_id

    def action(self, direction: Direction, connection: LiveConnection) -> Action | None:
        """The action of the first rule that matches a connection, if one does."""
        if self.is_closed:
            return "deny"
        return next((rule.action for rule in self.rules(direction) if rule.matches(connection)), None)


class Firewalls(Value, frozen=True):
    """The firewall groups of one router."""

    # The interfaces that the server has spoken of. One of these that is in no group is open, and no other.
    ports: tuple[Text, ...] = ()
    # A group stays until the next fetch when its last port here has gone, for the sake of its status.
    groups: tuple[Group, ...] = ()

    def with_group(self, group: Group) -> "Firewalls":
        here = set(self.ports).intersection(group.ports)
        others = [
            replace(other, ports=tuple(port for port in other.ports if port not in here))
            for other in self.groups
            if other.id != group.id
        ]
        if not here and len(others) == len(self.groups):
            return self
        groups = (*others, replace(group, ports=tuple(sorted(here))))
        return Firewalls(self.ports, tuple(sorted(groups, key=lambda group: group.id)))

    def group_of(self, port_id: str) -> Group | None:
        return next((group for group in self.groups if port_id in group.ports), None)


class _RawRule(Value, frozen=True):
    action: Action
    ip_version: Version
    id: Text = ""
    name: Label | None = None
    enabled: bool = True
    protocol: Text | int | None = None
    source_ip_address: Text | None = None
    destination_ip_address: Text | None = None
    source_port: Text | int | None = None
    destination_port: Text | int | None = None

    def _bad(self, what: str) -> MalformedInput:
        return MalformedInput(f"rule {self.id!a:.40}: {what}")

    def _protocol(self) -> int | None:
        name = str(self.protocol or "").lower()
        if name == constants.PROTO_NAME_ICMP and self.ip_version == 6:
            name = constants.PROTO_NAME_IPV6_ICMP
        if name and name not in constants.IP_PROTOCOL_MAP:
            raise self._bad(f"{name!a:.40} is no protocol")
        return int(constants.IP_PROTOCOL_MAP[name]) if name else None

    def _prefix(self, text: str | None) -> Cidr | None:
        cidr = read_cidr(text) if text else None
        if text and (cidr is None or cidr.version != self.ip_version):
            raise self._bad(f"{text!a:.60} is no IPv{self.ip_version} prefix")
        return cidr.network if cidr and cidr.length else None

    def _ports(self, text: str | int | None) -> PortRange | None:
        if text is None:
            return None
        found = _RANGE.fullmatch(str(text))
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (1, 0)
        if not first <= last <= 65535:
            raise self._bad(f"{text!a:.40} is no range of ports")
        if self._protocol() not in _WITH_PORTS:
            raise self._bad("it has ports, and is neither for TCP nor for UDP")
        return first, last

    def checked(self, position: int) -> Rule:
        return Rule(
            self.action,
            self.ip_version,
            self._protocol(),
            self._prefix(self.source_ip_address),
            self._prefix(self.destination_ip_address),
            self._ports(self.source_port),
            self._ports(self.destination_port),
            # It becomes part of a rule.
            self.id if _ID.fullmatch(self.id) else None,
            self.name,
            position,
        )


class _RawGroup(Value, frozen=True):
    id: Uuid
    ports: Annotated[tuple[Text, ...], Meta(max_length=MAX_NEIGHBOURS)]
    status: Text = ""
    name: Label | None = None
    project_id: Text | None = None
    tenant_id: Text | None = None
    admin_state_up: bool = True
    ingress_rule_list: Any = None
    egress_rule_list: Any = None
    ingress_firewall_policy_id: Text | None = ""
    egress_firewall_policy_id: Text | None = ""


def _rules(raw: object, what: str) -> tuple[Rule, ...]:
    rules = parse(parse_list(raw, what, MAX_RULES), list[_RawRule], what)
    return tuple(rule.checked(position) for position, rule in enumerate(rules, 1) if rule.enabled)


def parse_group(raw: object, *, with_rules: bool = True) -> Group:
    """Read a group. A rule that cannot be understood might be a `deny`, so it closes the group."""
    found = parse(raw, _RawGroup, "firewall group")
    project = found.project_id or found.tenant_id
    group = Group(
        *(found.id, found.name, project, found.admin_state_up, found.status, found.ports, bool(found.ports)),
        ingress_policy_id=found.ingress_firewall_policy_id,
        egress_policy_id=found.egress_firewall_policy_id,
    )
    if not with_rules:
        return group
    try:
        ingress = _rules(found.ingress_rule_list, "ingress rules")
        return replace(group, ingress=ingress, egress=_rules(found.egress_rule_list, "egress rules"))
    except MalformedInput as error:
        return replace(group, why_invalid=str(error))
