"""What a pass has failed to add or change, as far as a public address can depend on it."""

from collections.abc import Sequence

from l3agent.model.values import DEFAULT_ROUTE, IP, Cidr
from l3agent.state.namespace import Failure, Namespace


class Damage:
    def __init__(self, wanted: Namespace, failures: Sequence[Failure]) -> None:
        changes = [
            f.change for f in failures if f.change and f.change.action != "remove" and not f.change.feature
        ]
        way_out = {port.device for port in wanted.ports if port.device.startswith("qg-")}
        if link := wanted.fip_link:
            way_out = {link.device, link.peer, *(address.device for address in link.announced)}
        broken_devices = {change.device for change in changes if change.kind in ("port", "device")}
        self._to_all = not broken_devices.isdisjoint(way_out) or any(
            (change.action == "add" and change.kind in ("namespace", "nft table"))
            or (change.device in way_out and (change.prefix == DEFAULT_ROUTE[4] or change.kind == "rule"))
            for change in changes
        )
        self._prefixes = {change.prefix for change in changes}
        self._subnets = [address.cidr for address in wanted.addresses if address.device in broken_devices]
        # A step that ended early, or a refused nftables transaction, has left things as they were.
        self.is_unknown = any(f.change is None for f in failures) or any(
            change.kind in ("nft table", "nft chain", "nft set", "nft element") for change in changes
        )

    def harms(self, public: Cidr, fixed: IP | None) -> bool:
        """Whether the way from a public prefix to the tenant's address is broken."""
        if self._to_all or public in self._prefixes:
            return True
        return bool(
            fixed and (fixed.with_length() in self._prefixes or any(n.holds(fixed) for n in self._subnets))
        )
