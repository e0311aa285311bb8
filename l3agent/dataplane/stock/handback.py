"""Gives a host back to the stock agent. All that it needs is read from the kernel."""

import os

from l3agent import files
from l3agent.dataplane import lo_alias
from l3agent.dataplane.drivers import Drivers
from l3agent.dataplane.linux import addresses, links, netns, rules
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.values import Cidr
from l3agent.state.network import EXIT_TABLE, FLOATING_PRIORITIES


def _link_pairs(netlink: Netlink) -> list[Cidr]:
    uplinks = {link.ifindex for name, link in links.read_all(netlink).items() if name.startswith("rfp-")}
    present = addresses.read(netlink)
    return [
        Cidr(item.cidr).network for item in present if item.ifindex in uplinks and item.cidr.endswith("/31")
    ]


def _priorities(netlink: Netlink, fixed_by_floating: dict[str, str]) -> dict[str, int]:
    exits = (rule for rule in rules.read(netlink) if rule.table == EXIT_TABLE)
    by_source = {rule.source: rule.priority for rule in exits if rule.priority in FLOATING_PRIORITIES}
    found = {floating: by_source.get(f"{fixed}/32") for floating, fixed in fixed_by_floating.items()}
    return {floating: priority for floating, priority in found.items() if priority}


def _write_allocations(state_path: str, name: str, values: dict[str, object]) -> None:
    """The stock agent runs as the owner of `state_path`, and rewrites the file in place."""
    path = f"{state_path}/{name}"
    earlier = dict(line.partition(",")[::2] for line in (files.read(path) or "").split())
    # After an interrupted hand-back the stock agent has some namespaces already, and their lines must stay.
    taken = set(map(str, values.values()))
    kept = {key: value for key, value in earlier.items() if value not in taken}
    files.write(path, "".join(f"{key},{value}\n" for key, value in (kept | values).items()))
    owner = os.stat(state_path)
    os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def release(tools: Drivers, state_path: str, names: list[NamespaceId]) -> tuple[list[NamespaceId], list[str]]:
    """Without its allocation files, the stock agent would renumber links and rules under live traffic."""
    ours, warnings = [], tools.daemons.release()
    pairs: dict[str, object] = {}
    priorities: dict[str, object] = {}
    for name in names:
        with Netlink(name) as netlink, netlink.entered():
            # A takeover that was cut short has left our table, but no stamp.
            if lo_alias.read(links.read_some(netlink, ["lo"])) is None and not tools.netfilter.is_loaded(
                name
            ):
                continue
            ours.append(name)
            if name.is_qrouter:
                pairs.update((name.owner_id, pair) for pair in _link_pairs(netlink))
                priorities.update(_priorities(netlink, tools.netfilter.floating_ips(name)))
            tools.netfilter.prepare_hand_back(name)
    if pairs:
        _write_allocations(state_path, "fip-linklocal-networks", pairs)
        _write_allocations(state_path, "fip-priorities", priorities)
    return ours, warnings


def leave(tools: Drivers, name: str, *, force: bool) -> bool:
    """Our rules go only once the stock agent's are loaded, so NAT has no gap."""
    if netns.exists(name):
        with Netlink(name) as netlink, netlink.entered():
            if not force and not (tools.netfilter.stock_is_ready(name) and tools.daemons.released(name)):
                return False
            tools.netfilter.hand_back(name)
            lo_alias.write(netlink, None)
    tools.daemons.finish_release(name)
    tools.forget(name)
    return True
