"""Removes what the stock agent put into a namespace, once our table does the same work."""

import re

from l3agent.dataplane.nftables import conntrack, stale
from l3agent.dataplane.nftables.netlink import Socket
from l3agent.dataplane.stock import iptables
from l3agent.dataplane.stock.iptables import PREFIX, Backend, Saved
from l3agent.errors import DataplaneError
from l3agent.state.nat import NatAndScopes

SCOPE_MASK = 0xFFFF0000
_STOCK_MARK_IDS = range(1024, 2048)
_TRANSLATED = re.compile(r"-d ([0-9.]+)/32 .*-j DNAT |-j SNAT --to-source ([0-9.]+)")


def scope_mark(number: int) -> int:
    """The stock agent's mark for `Scope.number`."""
    return (_STOCK_MARK_IDS.start + number) << 16


def _require_known(wanted: NatAndScopes, tables: dict[str, Saved]) -> None:
    chains = [chain for table in tables.values() for chain in table.chains]
    for what, unknown, chain_prefix in (
        ("port forwardings", wanted.forwardings is None, "pf-"),
        ("conntrack helpers", wanted.helpers is None, "cth-"),
        ("NDP proxies", wanted.ndp is not None and wanted.ndp.published is None, "NDP"),
    ):
        if unknown and any(chain.startswith(PREFIX + chain_prefix) for chain in chains):
            raise DataplaneError(f"the stock agent's iptables rules stay until the router's {what} are known")


def remove_chains(netlink: Socket, backend: Backend, wanted: NatAndScopes, installed: NatAndScopes) -> None:
    tables = iptables.save(backend)
    _require_known(wanted, tables)
    nat = (rule for rule in tables.get("nat", Saved()).rules if rule.startswith(PREFIX))
    addresses = {match[1] or match[2] for match in map(_TRANSLATED.search, nat) if match}
    # Some may have changed while no agent ran. Until they are gone, the chains are the marker for that.
    stale.sweep(netlink, installed, addresses)
    iptables.remove(backend, tables)
    if backend.version == 6 or not conntrack.any_tracked():
        return
    # The chains translated what our table does not until this moment.
    stale.sweep(netlink, installed, addresses)
    if not any(scope.number for scope in wanted.scopes if scope.version == 4):
        return
    # A stock agent that comes back numbers the scopes anew, and loads the rule that restores old marks
    # before the rules that correct them. A connection without a mark comes to no harm.
    marked = [c for c in conntrack.everything(netlink) if c.mark >> 16 in _STOCK_MARK_IDS]
    for connection in marked:
        conntrack.set_mark(netlink, connection, 0, SCOPE_MASK)
