"""Gives a host back to the stock agent. All that it needs is read from the kernel."""

import contextlib
import os
from collections.abc import Iterator

from l3agent import files
from l3agent.dataplane import lo_alias
from l3agent.dataplane.driver import Host
from l3agent.dataplane.fip_link import link_pairs
from l3agent.dataplane.linux import links, netns, rules
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.nftables.session import Session
from l3agent.dataplane.stock import nat_handback
from l3agent.errors import DataplaneError
from l3agent.model.components import ComponentType, NamespaceId
from l3agent.state.network import EXIT_TABLE, FLOATING_PRIORITIES


@contextlib.contextmanager
def _opened(host: Host, name: str) -> Iterator[tuple[Netlink, Session]]:
    with (
        netns.entered(name) as inside,
        Netlink(inside) as netlink,
        host.netfilter.sessions.open(inside) as session,
    ):
        yield netlink, session


def _is_dvr(netlink: Netlink) -> bool:
    purpose = lo_alias.read(links.read_some(netlink, ["lo"])) or ""
    return purpose.startswith((ComponentType.CENTRALIZED, ComponentType.DISTRIBUTED))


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


def consequences(host: Host, names: list[NamespaceId]) -> list[str]:
    """What the stock agent will do to these namespaces that a hand-back cannot prevent. It only reads."""
    found = [line for driver in host.drivers for line in driver.consequences()]
    for name in names:
        with _opened(host, name) as (netlink, session):
            found += (
                f"{name}: {line}" for line in nat_handback.consequences(session, is_dvr=_is_dvr(netlink))
            )
    return found


def release(host: Host, names: list[NamespaceId]) -> tuple[list[NamespaceId], list[str]]:
    """Prepare for the stock agent.

    Without its allocation files it would renumber links under live traffic.
    """
    state_path = host.runtime.settings.state_path
    if host.runtime.settings.keeper_path not in (None, state_path):
        raise DataplaneError(
            "the stock agent cannot adopt daemons whose files are outside state_path",
            "stop the keeper, unset [l3agent] keeper_path, and run this again",
        )
    ours, warnings = [], [line for driver in host.drivers for line in driver.release()]
    pairs: dict[str, object] = {}
    priorities: dict[str, object] = {}
    for name in names:
        with _opened(host, name) as (netlink, session):
            # A takeover that was cut short has left our tables, but no stamp.
            if lo_alias.read(links.read_some(netlink, ["lo"])) is None and not session.socket.our_tables():
                continue
            ours.append(name)
            if name.is_qrouter:
                pairs.update((name.owner_id, pair) for pair in link_pairs(netlink, "rfp-").values())
                priorities.update(_priorities(netlink, nat_handback.floating_ips(session)))
            nat_handback.prepare(session)
    if pairs:
        _write_allocations(state_path, "fip-linklocal-networks", pairs)
        _write_allocations(state_path, "fip-priorities", priorities)
    return ours, warnings


def leave(host: Host, name: NamespaceId, *, force: bool) -> bool:
    """Our rules go only once the stock agent's are loaded, so NAT has no gap."""
    if netns.exists(name):
        with _opened(host, name) as (netlink, session):
            filters = not _is_dvr(netlink)
            if not force and not (
                nat_handback.stock_is_ready(session, filters=filters)
                and all(driver.is_released(name) for driver in host.drivers)
            ):
                return False
            nat_handback.finish(session)
            for rule in (rule for rule in rules.read(netlink) if rule.is_a_features):
                rules.removal(netlink, rule).run()
            lo_alias.write(netlink, "")
    for driver in reversed(host.drivers):
        driver.finish_release(name)
    host.forget(name).result()
    return True
