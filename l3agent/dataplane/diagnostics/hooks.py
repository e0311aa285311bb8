"""A namespace's netfilter chains, ours and other programs', in the order in which they see a packet."""

import functools
import re
import socket
from collections.abc import Callable

from l3agent.dataplane.diagnostics.iptables_rules import PRIORITIES, IptablesTable
from l3agent.dataplane.diagnostics.packet import Packet
from l3agent.dataplane.diagnostics.ruleset import NftTable, Note
from l3agent.dataplane.nftables.netfilter_socket import INET, NETDEV
from l3agent.dataplane.nftables.session import Session
from l3agent.dataplane.nftables.table import FEATURE_PREFIX, NAME, is_ours
from l3agent.dataplane.stock import iptables
from l3agent.errors import DataplaneError
from l3agent.model.values import IP
from l3agent.state.diagnostics import TraceQuery

_FAMILIES = {4: (socket.AF_INET, "ip"), 6: (socket.AF_INET6, "ip6")}
_DORMANT = 1
_PLAIN_NAME = re.compile(r"[A-Za-z_][\w./-]*", re.ASCII)

# It returns whether it has translated the packet.
Chain = Callable[[Packet], object]


class Hooks:
    def __init__(
        self, session: Session, question: TraceQuery, way_back: Callable[[IP], str], note: Note
    ) -> None:
        """`way_back` gives the device that the kernel routes an address to."""
        self._session, self._question = session, question
        self._table = functools.partial(NftTable, session, way_back=way_back, note=note)
        self.caveats: list[str] = []
        # The hook, the priority, whether it is a NAT chain, and the chain.
        self._chains: list[tuple[str, int, bool, Chain]] = []
        number, family = _FAMILIES[question.source.version]
        inet, own_family = session.socket.tables(INET), session.socket.tables(number)
        if inet.get(NAME) != 0:
            self.caveats.append(f"the table {NAME} is missing or dormant: nothing is translated or filtered")
        if iptables.legacy_tables(question.source.version):
            self._add_iptables(iptables.Backend(question.source.version, "legacy"))
        if own_family.keys() & PRIORITIES.keys():
            for name in self._add_iptables(iptables.Backend(question.source.version, "nft")):
                own_family.pop(name, None)
        for kind, tables in (("inet", inet), (family, own_family), ("netdev", session.socket.tables(NETDEV))):
            for name, flags in tables.items():
                self._add_nftables(kind, name, flags)
        self._chains.sort(key=lambda chain: chain[1])

    def _add_iptables(self, backend: iptables.Backend) -> list[str]:
        """Returns the names of its tables."""
        try:
            saved = iptables.save(self._session.inside, backend)
        except DataplaneError as error:
            # Without the program, those of the other backend are read as nftables' own.
            self.caveats += [f"{backend} was not followed: {error.cause}"] if backend.kind == "legacy" else []
            return []
        for table in (IptablesTable(backend, name, rules, self.caveats) for name, rules in saved.items()):
            for hook, priority in table.hooks():
                self._chains.append((hook, priority, table.name == "nat", functools.partial(table.run, hook)))
        return list(saved)

    def _add_nftables(self, family: str, name: str, flags: int) -> None:
        is_foreign = family != "inet" or not is_ours(name)
        feature = name.removeprefix(FEATURE_PREFIX)
        is_skipped = self._question.is_reply or feature == self._question.without_table
        if flags & _DORMANT or (is_skipped and not is_foreign):
            return
        # Some releases of libnftables crash when they list a table that has flags.
        if flags or family == "netdev" or not _PLAIN_NAME.fullmatch(name):
            self.caveats.append(f"the table {family} {name} is not ours, and was not followed")
            return
        dropper = feature if feature in self._question.droppers else None
        table = self._table(f"{family} {name}", self.caveats, is_foreign=is_foreign, feature=dropper)
        for chain in table.base_chains:
            self._chains.append(
                (chain["hook"], chain["prio"], chain["type"] == "nat", functools.partial(table.run, chain))
            )

    def run(self, hook: str, packet: Packet) -> None:
        """Changes the packet as the rules would. Once one NAT chain has translated it, no other is asked."""
        is_translated = packet.is_reply
        for _, _, is_nat, chain in (chain for chain in self._chains if chain[0] == hook):
            if not (is_nat and is_translated):
                is_translated |= bool(chain(packet))
