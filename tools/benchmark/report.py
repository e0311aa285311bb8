"""The results as Markdown tables, and their place in docs/reference/performance.md."""

import itertools
import re
import shutil
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from lab.bgp import DAEMONS
from lab.waiting import LabError
from tools.benchmark import chart
from tools.benchmark.results import Results

_BEGIN, _END = "<!-- tools/benchmark/run --publish writes from here -->", "<!-- to here -->"
_KINDS = {"legacy": "legacy", "centralized": "DVR centralized", "distributed": "DVR distributed"}
_UNITS = {"_ms": "ms", "_s": "s", "_mb": "MB", "_kpps": "kpps", "_percent": "%"}

# The row, its title, and how many times faster than the stock agent l3agent aims to be.
_COMPARED = [
    *((f"restart_ms.{kind}", f"Restart per router, {text}", 400) for kind, text in _KINDS.items()),
    *((f"cold_ms.{kind}.internal", f"Build per router, {text}", 12) for kind, text in _KINDS.items()),
    *((f"cold_ms.{kind}.veth", f"Build per router, {text}, veth", 80) for kind, text in _KINDS.items()),
    ("floating_ip_ms.legacy", "New floating IP from the reply, legacy", 30),
    ("floating_ip_ms.distributed", "New floating IP from the reply, DVR", 60),
    ("real_server.floating_ip_ms", "New floating IP from the notification, DVR, real server", 10),
    ("real_server.restart_s", "Restart to ready, legacy, real server", 10),
    ("firewall_ms.small", "Firewall rule from the cast, few rules", 10),
    ("firewall_ms.large", "Firewall rule from the cast, many rules", 10),
    ("failover_s.default", "HA failover gap, default timers", 0),
]
# By the kind of port: the end of the title, and at most how many times the floor l3agent aims to take.
_FLOORS = {"internal": ("", 1.2), "veth": (", veth", 1.5)}
# The title, the row, and the most that l3agent aims for.
_BOUNDED = [
    *(
        (f"{title}, {text}", f"scale.{kind}.large.{row}", most)
        for title, row, most in (
            ("CPU at rest, with resyncs", "with_resyncs_cpu_percent", 1),
            ("Memory", "memory_mb", 250),
            ("From damage to its repair", "repair_ms", 1000),
            ("One more floating IP", "floating_ip_ms", 50),
            ("A router's update", "idle_update_ms", 50),
            ("A router's update in a flood", "busy_update_ms", 250),
        )
        for kind, text in (("legacy", "legacy"), ("distributed", "DVR"))
    ),
    ("One more floating IP on a router that has many", "floating_ips.large.floating_ip_ms", 50),
    ("One more port on a large DVR subnet", "subnet_ports.large.new_port_ms", 50),
]
_SIDE_BY_SIDE = [
    *((f"restart_writes.{kind}", f"Writes seen in a restart, {text}") for kind, text in _KINDS.items()),
    ("failover_s.fast", "HA failover gap, `ha_vrrp_fast_advert_int = 0.1`"),
    ("memory_mb.legacy.first", "Memory with one legacy router"),
    ("tunnel_mb", "Memory for each VPN tunnel, proportional"),
    ("floating_ips.one.one_flow_kpps", "Forwarding one flow, one floating IP"),
    ("floating_ips.large.one_flow_kpps", "Forwarding one flow, many floating IPs"),
    ("floating_ips.one.new_flows_kpps", "Forwarding new flows, one floating IP"),
    ("floating_ips.large.new_flows_kpps", "Forwarding new flows, many floating IPs"),
    ("floating_ips.large.cold_s", "Building a router with many floating IPs"),
    ("greedy.update_ms", "Another router's update, beside a tenant's costliest routers"),
    ("greedy.growth_mb", "The most that memory grows by, for those routers"),
    ("on_call.log_lines", "Lines a second that the NAT log writes"),
    ("on_call.off.flooded_update_ms", "Another router's update during a flood of new flows"),
    ("on_call.log.flooded_update_ms", "The same, with the NAT log"),
]
_GROWN = {
    "scale.legacy": "legacy routers",
    "scale.distributed": "DVR routers on one `fip-`",
    "floating_ips": "floating IPs on a router",
    "subnet_ports": "ports on a DVR subnet",
}
_GROWING = {
    "cold_s": "Cold start",
    "cold_cpu_s": "The agent's CPU time in that",
    "restart_s": "Restart",
    "restart_writes": "Writes seen in a restart",
    "memory_mb": "Memory",
    "floating_ip_ms": "One more floating IP",
    "reply_ms": "Of that, until any client would have the reply",
    "new_port_ms": "One more port",
    "notified_s": "A router notified during the cold start",
    "rest_cpu_percent": "CPU at rest, of one core",
    "with_resyncs_cpu_percent": "The same, with resyncs",
    "repair_ms": "From damage to its repair",
    "idle_update_ms": "A router's update",
    "busy_update_ms": "The same, beside 500 notifications a second",
}
_ON_CALL = {
    "off": "Nothing",
    "counters": "`traffic_counters`",
    "rate_limit": "`max_new_connections_per_second`",
    "count_limit": "`max_connections_per_address`",
    "log": "`snat_log`",
}
_HA_COLUMNS = {("small", "stock"): "Stock", ("small", "l3agent"): "l3agent", ("large", "l3agent"): "l3agent"}
_HA_HOSTS = {
    "cold_s": "Cold start",
    "memory_mb": "Memory, proportional",
    "rest_cpu_percent": "CPU at rest, of one core",
    "loss_last_s": "Loss of a host, until the last router carries packets",
    "loss_spread_s": "The same, from the first router",
    "heal_s": "A healed split, until the last transition",
    "heal_promotions": "Promotions in that",
    "heal_silent": "Routers that carry nothing after that",
}
_ANNOUNCED = [
    ("move_ms", "A floating IP moves to another rack, until its first packet", 300),
    ("host_loss_s", "A host of HA routers goes silent, until the other rack has all its addresses", 0),
]
_RIVALS = {"stock": "Stock", "ovn": "OVN", "l3agent": "l3agent"}
_OUTAGE = {
    "loss_s": "Loss of the host, longest silence",
    "loss_stream": "SNAT streams that survive it",
    "return_s": "Its return, longest silence",
    "return_pings": "Pings lost in that",
    "return_silent": "Flows of pings that are still dead when the wait ends",
    "return_stream": "SNAT streams that survive it",
    "memory_mb": "The host's memory, proportional",
    "memory_mb.switch": "Of that, Open vSwitch",
    "memory_mb.ovs_agent": "Of that, the OVS agent",
    "memory_mb.router": "Of that, the L3 agent or `ovn-controller`",
    "memory_mb.daemons": "Of that, keepalived, conntrackd and haproxy",
}
_NEW = {
    "floating_ip_ms": "New floating IP, until its first packet",
    "floating_ip_ms.calls": "Until the API call returns",
    "router_ms": "New HA router, until its first packet",
    "router_ms.calls": "Until the two API calls return",
}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 10 else f"{value:.2g}"


def _median(results: Results, name: str, agent: str) -> float | None:
    row = results.rows.get(name, {}).get(agent)
    return float(statistics.median(row["samples"])) if row else None


def _unit(name: str) -> str:
    return next((unit for end, unit in _UNITS.items() if re.search(rf"{end}(\.|$)", name)), "")


def _verdict(target: str, is_met: bool) -> str:
    return f"{target}: {'met' if is_met else '**missed**'}"


def _cell(results: Results, name: str, agent: str) -> str:
    """The median, and the range of the samples."""
    row = results.rows.get(name, {}).get(agent)
    if row is None:
        return "-"
    low, high = _number(min(row["samples"])), _number(max(row["samples"]))
    spread = f" ({low} to {high})" if low != high else ""
    return f"{_number(statistics.median(row['samples']))} {_unit(name)}".strip() + spread


def _sizes(results: Results, name: str) -> str:
    sizes = (results.rows[name][agent]["size"] for agent in _RIVALS if agent in results.rows[name])
    return " / ".join(f"{size:,}" for size in dict.fromkeys(sizes))


def _ratio(results: Results, name: str) -> float | None:
    stock, ours = _median(results, name, "stock"), _median(results, name, "l3agent")
    return stock / ours if stock and ours else None


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"| {' | '.join(headings)} |", "|---" * len(headings) + "|", *lines]) if lines else ""


def _both(results: Results, name: str) -> list[str]:
    return [_sizes(results, name), _cell(results, name, "stock"), _cell(results, name, "l3agent")]


def _compared(results: Results) -> Iterator[list[str]]:
    for name, title, target in _COMPARED:
        if name in results.rows:
            ratio = _ratio(results, name)
            verdict = _verdict(str(target), ratio >= target) if ratio and target else "-"
            yield [title, *_both(results, name), _number(ratio) if ratio else "-", verdict]


def _floors(results: Results) -> Iterator[list[str]]:
    for (ports, (end, most)), (kind, text) in itertools.product(_FLOORS.items(), _KINDS.items()):
        name = f"cold_ms.{kind}.{ports}"
        floor, ours = (_median(results, name, who) for who in ("floor", "l3agent"))
        if floor and ours:
            cells = [_cell(results, name, who) for who in ("floor", "l3agent")]
            yield [
                f"{text[0].upper()}{text[1:]}{end}",
                *cells,
                f"{ours / floor:.2f}",
                _verdict(str(most), ours / floor <= most),
            ]


def _bounded(results: Results) -> Iterator[list[str]]:
    for title, name, most in _BOUNDED:
        if (value := _median(results, name, "l3agent")) is not None:
            yield [
                title,
                f"{_number(value)} {_unit(name)}",
                _verdict(f"{most:,} {_unit(name)}", value <= most),
            ]


def _growth(results: Results) -> Iterator[list[str]]:
    for group, things in _GROWN.items():
        sizes = [
            results.rows.get(f"{group}.{label}.cold_s", {}).get("l3agent") for label in ("small", "large")
        ]
        if all(sizes):
            yield [f"**{things[0].upper()}{things[1:]}**", *(f"**{row['size']:,}**" for row in sizes if row)]
            for name, title in _GROWING.items():
                cells = [_cell(results, f"{group}.{label}.{name}", "l3agent") for label in ("small", "large")]
                if cells != ["-", "-"]:
                    yield [title, *cells]


def _ha_hosts(results: Results) -> str:
    sizes = {key: results.rows.get(f"ha.{key[0]}.cold_s", {}).get(key[1]) for key in _HA_COLUMNS}
    columns = {key: f"{_HA_COLUMNS[key]}, {row['size']}" for key, row in sizes.items() if row}
    rows = (
        [title, *(_cell(results, f"ha.{label}.{name}", agent) for label, agent in columns)]
        for name, title in _HA_HOSTS.items()
    )
    return _table(["A host of HA routers", *columns.values()], rows) if columns else ""


def _rival_cell(results: Results, name: str, agent: str) -> str:
    if name.endswith("_stream") and (row := results.rows[name].get(agent)):
        return f"{sum(row['samples']):.0f} of {len(row['samples'])}"
    return _cell(results, name, agent)


def _rivals(results: Results) -> Iterator[list[str]]:
    titles = {f"{label}.{name}": title for label in ("one", "many") for name, title in _OUTAGE.items()}
    for row, title in (titles | _NEW).items():
        if (name := f"rivals.{row}") in results.rows:
            yield [title, _sizes(results, name), *(_rival_cell(results, name, agent) for agent in _RIVALS)]
    if "rivals.load" in results.rows:
        yield ["The machine's load average", "-", *(_cell(results, "rivals.load", each) for each in _RIVALS)]


def _on_call(results: Results) -> Iterator[list[str]]:
    for variant, title in _ON_CALL.items():
        cells = []
        for flows in ("one_flow", "new_flows"):
            name = f"on_call.{variant}.{flows}_kpps"
            rate, plain = (_median(results, each, "l3agent") for each in (name, f"on_call.off.{flows}_kpps"))
            if rate and plain:
                cells += _cell(results, name, "l3agent"), f"{100 * (1 - rate / plain):.1f} %"
        if cells:
            yield [title, *cells]


def _announced(results: Results) -> Iterator[list[str]]:
    for row, title, most in _ANNOUNCED:
        names = [name for daemon in DAEMONS if (name := f"announced.{row}.{daemon}") in results.rows]
        if names:
            slowest = max(_median(results, name, "l3agent") or 0 for name in names)
            yield [
                title,
                _sizes(results, names[0]),
                *(_cell(results, f"announced.{row}.{daemon}", "l3agent") for daemon in DAEMONS),
                _verdict(f"{most} {_unit(row)}", slowest <= most) if most else "-",
            ]


def tables(results: Results) -> str:
    beside = ([title, *_both(results, name)] for name, title in _SIDE_BY_SIDE if name in results.rows)
    parts = [
        f"Measured on {results.machine}.",
        _table(["Measure", "Size", "Stock", "l3agent", "Times faster", "Target"], _compared(results)),
        _table(["Beside OVN", "Routers", *_RIVALS.values()], _rivals(results)),
        _table(["Build per router", "Floor", "l3agent", "Times the floor", "At most"], _floors(results)),
        _table(["On a large host", "l3agent", "At most"], _bounded(results)),
        _table(["Measure", "Size", "Stock", "l3agent"], beside),
        _table(["l3agent as it grows", "Small", "Large"], _growth(results)),
        _ha_hosts(results),
        _table(["Announced by BGP", "Size", "FRR", "BIRD", "At most"], _announced(results)),
        _table(["Forwarding with", "One flow", "Less by", "New flows", "Less by"], _on_call(results)),
    ]
    return "\n\n".join(filter(None, parts))


def publish(results: Results, docs: Path) -> None:
    page = docs / "performance.md"
    head, begun, rest = (page.read_text() if page.exists() else "").partition(_BEGIN)
    _, ended, tail = rest.partition(_END)
    if not (begun and ended):
        raise LabError(f"{page} lacks the lines {_BEGIN} and {_END}")
    page.write_text(f"{head}{_BEGIN}\n\n{tables(results)}\n\n{_END}{tail}")
    bars = [
        chart.Bar(title, ratio, target)
        for name, title, target in _COMPARED
        if target and (ratio := _ratio(results, name))
    ]
    (docs / "performance.svg").write_text(chart.draw(bars))
    if results.path.resolve() != (docs / "performance.json").resolve():
        shutil.copyfile(results.path, docs / "performance.json")
