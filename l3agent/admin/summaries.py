"""Cuts the answers of `status` and `top` down to what matters. The commands import it too."""

import collections
from collections.abc import Mapping
from typing import Any

MEASURES = {"connections": "connections", "bits": "bits_per_second", "packets": "packets_per_second"}
_MOST_COMPONENTS, _MOST_ITEMS, _LONGEST_TEXT = 20, 5, 300


def first_by_any_measure(rows: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """The rows of `top` that are among the first `count` by any measure."""
    chosen = {
        id(row): row
        for by in MEASURES.values()
        for row in sorted(rows, key=lambda row: -row[by])[:count]
        if row[by]
    }
    return list(chosen.values())


def _failing_services(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [service for service in row["services"] if service["status"] in ("ERROR", "DOWN")]


def is_unhealthy(row: Mapping[str, Any]) -> bool:
    return bool(
        row["state"] != "programmed"
        or row["ha_state"] not in (None, "active", "standby")
        or row.get("fitness") == "unfit"
        or row["left_out"]
        or _failing_services(row)
    )


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value[:_MOST_ITEMS]))
    return value[:_LONGEST_TEXT] if isinstance(value, str) else value


def of_status(status: Mapping[str, Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    """A host's status with counts, and only its first unhealthy components, the unprogrammed ones first."""
    unhealthy = sorted(filter(is_unhealthy, rows), key=lambda row: row["state"] == "programmed")
    shown = (row | {"services": _failing_services(row)} for row in unhealthy[:_MOST_COMPONENTS])
    ha_states = collections.Counter(row["ha_state"] for row in rows)
    return {
        **status,
        "routers": len({row["router_id"] for row in rows} - {None}),
        "active": ha_states["active"],
        "standby": ha_states["standby"],
        "unhealthy": len(unhealthy),
        "components": list(map(_shortened, shown)),
    }
