"""Removes the stock agent's chains and rate limits from a namespace, once our tables do the same work."""

import functools
import logging
import socket
from typing import NamedTuple

from pyroute2 import IPRoute

from l3agent.dataplane.linux.links import added_qdiscs
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.linux.netns import Entered
from l3agent.dataplane.nftables import conntrack, stale
from l3agent.dataplane.nftables.driver import Goal, Netfilter, WantedTables
from l3agent.dataplane.nftables.session import Session
from l3agent.dataplane.nftables.table import NAME
from l3agent.dataplane.stock import iptables
from l3agent.dataplane.stock.iptables import PREFIX, Backend, Saved
from l3agent.errors import DataplaneError
from l3agent.state.namespace import Change, nothing

_ROOT, _INGRESS = 0xFFFFFFFF, 0xFFFFFFF1
_STOCK_QDISCS = (("htb", _ROOT), ("ingress", _INGRESS))
_STOCK_PRIORITY = 1
_IPV4 = 0x0800
LOG = logging.getLogger(__name__)
SCOPE_MASK = 0xFFFF0000
_STOCK_MARK_IDS = range(1024, 2048)


class Policers(NamedTuple):
    device: str
    ifindex: int
    qdisc: str
    handle: int
    # The qdisc holds nothing else, so it can go too.
    alone: bool


def find_policers(inside: Entered, netlink: Netlink) -> list[Policers]:
    """Find the stock agent's rate limits. `IPRoute` is slow to open, so only a qdisc has it opened."""
    inside.verify()
    found = []
    for index, qdisc, handle, parent in added_qdiscs(netlink):
        if (qdisc, parent) not in _STOCK_QDISCS:
            continue
        device = socket.if_indextoname(index)
        if not device.startswith(("qg-", "rfp-")):
            continue
        with IPRoute() as route:
            filters = list(route.get_filters(index=index, parent=handle))
            classes = list(route.get_classes(index=index)) if qdisc == "htb" else []
        stock = [
            item for item in filters if item.get("kind") == "u32" and item["info"] >> 16 == _STOCK_PRIORITY
        ]
        if stock and not classes:
            found.append(Policers(device, index, qdisc, handle, len(stock) == len(filters)))
    return found


def remove_policers(inside: Entered, policers: Policers) -> None:
    inside.verify()
    with IPRoute() as route:
        if policers.alone:
            parent = _ROOT if policers.qdisc == "htb" else _INGRESS
            route.tc("del", index=policers.ifindex, handle=policers.handle, parent=parent)
        else:
            info = _STOCK_PRIORITY << 16 | socket.htons(_IPV4)
            route.tc("del-filter", index=policers.ifindex, parent=policers.handle, info=info)


def scope_mark(number: int) -> int:
    """The stock agent's mark for `Scope.number`."""
    return (_STOCK_MARK_IDS.start + number) << 16


def _require_known(wanted: WantedTables, tables: dict[str, Saved]) -> None:
    chains = [chain for table in tables.values() for chain in table.chains]
    for what, unknown, chain_prefix in (
        ("port forwardings", wanted.nat.forwardings is None, "pf-"),
        ("conntrack helpers", wanted.is_unknown("conntrack_helper"), "cth-"),
        ("NDP proxies", wanted.is_unknown("ndp_proxy"), "NDP"),
    ):
        if unknown and any(chain.startswith(PREFIX + chain_prefix) for chain in chains):
            raise DataplaneError(f"the stock agent's iptables rules stay until the router's {what} are known")


def _remove_chains(session: Session, backend: Backend, tables: dict[str, Saved], goal: Goal) -> None:
    netlink, installed = session.socket, goal.nat
    session.wrote |= backend.kind == "nft"
    nat = (rule for rule in tables.get("nat", Saved()).rules if rule.startswith(PREFIX))
    addresses = {match[1] or match[2] for match in map(iptables.TRANSLATED.search, nat) if match}
    # Some may have changed while no agent ran. Until they are gone, the chains are the marker for that.
    stale.sweep(netlink, installed, addresses)
    iptables.remove(session.inside, backend, tables)
    for rule in iptables.foreign_rules_among(tables, installed):
        LOG.warning("A rule went with the stock chains of %s: %s %s", session.inside.name, backend, rule)
    if backend.version == 6 or not conntrack.count(netlink):
        return
    # The chains translated what our table does not until this moment.
    stale.sweep(netlink, installed, addresses)
    if not any(scope.number for scope in installed.scopes if scope.version == 4):
        return
    # A stock agent that comes back numbers the scopes anew, and loads the rule that restores old marks
    # before the rules that correct them. A connection without a mark comes to no harm.
    marked = [c for c in conntrack.everything(netlink) if c.mark >> 16 in _STOCK_MARK_IDS]
    for connection in marked:
        conntrack.set_mark(netlink, connection, 0, SCOPE_MASK)


class NatTakeover:
    """Removes what the stock agent put into a namespace, once our table does the same work."""

    def __init__(self, netfilter: Netfilter) -> None:
        self._netfilter = netfilter
        self._without_policers: set[str] = set()

    def plan(
        self, inside: Entered, netlink: Netlink, wanted: WantedTables, *, adopting: bool, dry_run: bool
    ) -> list[Change]:
        """Plan the removal of the stock agent's chains and policers. Call `Netfilter.plan` first."""
        backends = iptables.in_legacy(inside)
        if self._netfilter.has_iptables(inside.name):
            with self._netfilter.sessions.open(inside) as session:
                backends[:0] = iptables.in_nft(session.socket)
        changes = [
            Change(
                "remove",
                "stock chains",
                str(backend),
                functools.partial(self._chains, inside, backend),
                effect="replace",
            )
            for backend in backends
        ]
        for backend in backends if dry_run else ():
            found = iptables.foreign_rules_among(iptables.save(inside, backend), wanted.nat)
            changes += (Change("remove", "foreign rule", f"{backend} {rule}", nothing) for rule in found)
        if (adopting or changes or inside.name not in self._without_policers) and not wanted.is_unknown(
            "qos"
        ):
            self._without_policers.add(inside.name)
            for item in find_policers(inside, netlink) if wanted.nat.external_devices else ():
                self.forget(inside.name)
                remove = functools.partial(self._policers, inside, item)
                changes.append(
                    Change(
                        "remove",
                        "stock policers",
                        f"{item.qdisc} dev {item.device}",
                        remove,
                        effect="replace",
                    )
                )
        return changes

    def has_ipsec_rules(self, inside: Entered) -> bool:
        """Whether the stock agent has kept a VPN's traffic from NAT here."""
        with self._netfilter.sessions.open(inside) as session:
            backends = [*iptables.in_nft(session.socket), *iptables.in_legacy(inside)]
        tables = (iptables.save(inside, backend).get("nat", Saved()) for backend in backends)
        return any("--pol ipsec" in rule for table in tables for rule in table.rules)

    def _in_force(self, inside: Entered) -> Goal:
        goal = self._netfilter.in_force(inside.name)
        if goal is None or NAME not in goal.tables:
            raise DataplaneError("the stock agent's rules stay until ours are installed")
        return goal

    def _chains(self, inside: Entered, backend: Backend) -> None:
        goal, tables = self._in_force(inside), iptables.save(inside, backend)
        _require_known(goal.wanted, tables)
        with (
            self._netfilter.sessions.open(inside) as session,
            self._netfilter.not_yielding(session, goal.tables[NAME]),
        ):
            _remove_chains(session, backend, tables, goal)

    def _policers(self, inside: Entered, found: Policers) -> None:
        goal = self._in_force(inside)
        limits = (part for table in goal.wanted.features if table.feature == "qos" for part in table.parts)
        if any(limit in goal.refused for limit in limits):
            raise DataplaneError("the stock agent's policers stay until our limits are installed")
        remove_policers(inside, found)

    def forget(self, name: str) -> None:
        self._without_policers.discard(name)
