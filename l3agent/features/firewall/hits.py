"""The counted rules of the firewall's table, in the tenant's words, for `trace`, `check` and `show`."""

from collections.abc import Iterator, Mapping
from typing import Any

from l3agent.features.feature import Decision, DropReport
from l3agent.features.firewall import table
from l3agent.features.firewall.groups import NAME, Direction, Firewalls, Group, Rule
from l3agent.state.diagnostics import RuleHit
from l3agent.state.feature_table import hits_key
from l3agent.state.usage import Count, protocol_name

BY_A_RULE = DropReport(
    NAME,
    "firewall",
    "the tenant's firewall drops {what}: {reason}",
    "only the tenant can change the rules",
    is_tenants_choice=True,
)
AT_A_CLOSED_PORT = DropReport(
    "closed_port",
    "firewall",
    "the firewall drops {what}: {reason}",
    "have the project enable or mend the group; for an unknown one, `l3agent status` has the error",
)
_DIRECTIONS: dict[str, Direction] = {"ingress": "ingress", "egress": "egress"}
_VERBS = {"allow": "allows", "deny": "denies", "reject": "rejects"}


def _named(kind: str, name: str | None, id_: str | None) -> str:
    return " ".join(filter(None, (kind, name and f'"{name}"', id_ and f"({id_})")))


def _policy_title(group_id: str, group: Group | None, direction: Direction) -> str:
    policy_id = group.policy_id(direction) if group else ""
    policy = f"no {direction} policy" if policy_id is None else f"{direction} policy {policy_id}".rstrip()
    return f"{_named('firewall group', group.name if group else None, group_id)}, {policy}"


def _policy_fields(group_id: str | None, group: Group | None, direction: Direction) -> dict[str, Any]:
    name, policy_id = (group.name, group.policy_id(direction)) if group else (None, None)
    return {"group_id": group_id, "group_name": name, "direction": direction, "policy_id": policy_id or None}


def _why_closed(group: Group) -> tuple[str, str]:
    """A word for programs, and the end of a sentence."""
    if not group.admin_state_up:
        return "disabled", "is disabled"
    return "not_enforced", f"cannot be enforced ({group.why_invalid or 'its rules are not loaded'})"


def decision(place: table.Place, known: Firewalls, hit: RuleHit, *, ends_it: bool) -> Decision | None:
    """What a rule stands for. The kernel's label has the ids and the action, and `known` only adds names."""
    word, _, rest = hit.label.partition("_")
    fields: dict[str, Any] = dict.fromkeys(("rule_id", "rule_name", "position"))
    fields |= {"action": "deny", "packets": hit.packets}
    if word == table.CLOSED and (direction := _DIRECTIONS.get(rest)):
        device = hit.outgoing if direction == "ingress" else hit.incoming
        group = next((group for group in known.groups if device in place.devices_of(group)), None)
        cause, why = _why_closed(group) if group else ("unknown", "is unknown")
        whose = _named("firewall group", group.name, group.id) if group else "its firewall group"
        fields = _policy_fields(group.id if group else None, group, direction) | fields | {"cause": cause}
        text = f"{whose} {why}, so {device} is closed; hits: {hit.packets}"
        return Decision(text, fields, AT_A_CLOSED_PORT.table)
    way, _, group_id = hit.chain.partition("_")
    if not (direction := _DIRECTIONS.get(way)) or word not in (*_VERBS, table.NO_RULE):
        return None
    group = next((group for group in known.groups if group.id == group_id), None)
    if word == table.NO_RULE:
        # Under the stock verdicts, the other port's group may still allow it.
        text = "no rule matches" + (", so the default denies it" if ends_it else "")
        fields |= {"action": "deny" if ends_it else None, "cause": "no_rule"}
    else:
        rules = group.rules(direction) if group else ()
        name, position = next(((r.name, r.position) for r in rules if r.id == rest), (None, None))
        text = f"{_named(f'rule {position}' if position else 'a rule', name, rest)} {_VERBS[word]} it"
        fields |= {"rule_id": rest or None, "rule_name": name, "position": position}
        fields |= {"action": word, "cause": "rule"}
    return Decision(
        f"{_policy_title(group_id, group, direction)}: {text}; hits: {hit.packets}",
        _policy_fields(group_id, group, direction) | fields,
        BY_A_RULE.table if fields["action"] in ("deny", "reject") else None,
    )


def _match(rule: Rule) -> str:
    words = [f"IPv{rule.version}", "any" if rule.protocol is None else protocol_name(rule.protocol)]
    for word, prefix, ports in (
        ("from", rule.source, rule.source_ports),
        ("to", rule.destination, rule.destination_ports),
    ):
        if prefix or ports:
            words += filter(None, (word, prefix, ports and f"port {table.port_range(ports)}"))
    return " ".join(words)


def policies(group: Group, counters: Mapping[str, Count]) -> Iterator[dict[str, Any]]:
    """A group's rules in each direction. One that the kernel does not have, has no count."""

    def packets(chain: str, label: str) -> int | None:
        count = counters.get(hits_key(chain, label))
        return count.packets if count else None

    cause, why = _why_closed(group) if group.is_closed else (None, "")
    for direction in _DIRECTIONS.values():
        chain = f"{direction}_{group.id}"
        rules = [
            {"position": r.position, "id": r.id, "name": r.name, "action": r.action, "match": _match(r)}
            | {"packets": packets(chain, table.label(r)) if r.id else None}
            for r in group.rules(direction)
        ]
        last = (table.ENTRANCE, f"{table.CLOSED}_{direction}") if cause else (chain, table.NO_RULE)
        title = _policy_title(group.id, group, direction) + (f": the group {why}" if cause else "")
        yield _policy_fields(group.id, group, direction) | {
            "title": title,
            "closed": cause,
            "rules": rules,
            "packets": packets(*last),
        }
