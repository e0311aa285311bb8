"""Brings what one charon has loaded, and its SAs, in line with the wanted tunnels."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping

from l3agent.dataplane.daemons import programs
from l3agent.errors import DataplaneError
from l3agent.features.vpn.charon import TIMEOUT, Charon, ChildSa, IkeSa, Refused
from l3agent.features.vpn.connections import (
    PREFIX,
    Connection,
    Key,
    Message,
    connection_of_key,
    connections,
    tunnel_id,
)
from l3agent.features.vpn.state import Tunnel
from l3agent.features.vpn.strongswan import Strongswan, flush_kernel
from l3agent.model.values import nested
from l3agent.state.namespace import Change, FeatureObject

# Of the names that version 0.1.0 has loaded.
_OLDER_PREFIX = "ike-"
# A child that is so many seconds younger than its IKE SA has had a key exchange of its own, if any.
_LATER = 30
_CHANGED = "its connection has changed"
TUNNEL = FeatureObject("tunnel")


def _ids(children: Iterable[str]) -> str:
    return ", ".join(sorted(set(map(tunnel_id, children))))


def _departure_from_policy(ike: IkeSa, child: ChildSa, tunnel: Tunnel | None) -> str | None:
    """Why an SA that the stock agent or an older version has negotiated cannot stay."""
    if tunnel is None:
        return "its connection is gone, disabled or in error"
    selectors = ((child.local, tunnel.local_prefixes), (child.remote, tunnel.peer_prefixes))
    if (ike.version, *ike.hosts) != (tunnel.ike.version, tunnel.ike.local_address, tunnel.ike.peer_address):
        return _CHANGED
    if not child.is_installed:
        return None
    for negotiated, wanted in selectors:
        narrowed = set(negotiated).difference(wanted)
        if narrowed and narrowed != {prefix for prefix, _ in nested(narrowed, wanted)}:
            return _CHANGED
    if (child.protocol, child.mode) != (tunnel.protocol, "tunnel"):
        return f"it is {child.protocol} in {child.mode} mode, which its policy is not"
    others = ike.algorithms.difference(tunnel.ike.proposal.algorithms)
    if others := others | child.algorithms.difference(tunnel.proposal.algorithms):
        return f"it has {', '.join(sorted(others))}, which its policies do not allow"
    if tunnel.proposal.group not in child.algorithms and (ike.version == 1 or child.age + _LATER < ike.age):
        return f"it lacks the perfect forward secrecy of its policy, {tunnel.proposal.group}"
    return None


def _outdated_sas(
    sas: list[IkeSa],
    wanted: Mapping[str, Connection],
    loaded: Mapping[str, set[str]],
    rekeyed: Collection[str],
) -> Iterator[tuple[IkeSa | ChildSa, str]]:
    """The SAs that are to end, each with the reason. `rekeyed` names the connections whose key has changed.

    Ours go by their names. Another's stays while it fits its policies, until its tunnel is changed under us.
    """
    tunnels = {id_: tunnel for each in wanted.values() for id_, tunnel in each.tunnels.items()}
    changed: set[str] = set()
    for name, known in loaded.items():
        if name.startswith(PREFIX):
            now = wanted[name].children.keys() if name in wanted else set()
            # Another's IKE SA could not take a new child.
            changed.update(map(tunnel_id, known if name in rekeyed or now - known else known - now))
    for sa in sas:
        if sa.name.startswith(PREFIX):
            if sa.name not in wanted or sa.name in rekeyed:
                yield sa, _CHANGED
            else:
                yield from ((c, _CHANGED) for c in sa.children if c.name not in wanted[sa.name].children)
        # A responder learns its connection only from the peer's id.
        elif not sa.is_half_open:
            reasons = {
                child: _CHANGED if id_ in changed else _departure_from_policy(sa, child, tunnels.get(id_))
                for child in sa.children
                for id_ in [tunnel_id(child.name)]
            }
            ended = [(child, reason) for child, reason in reasons.items() if reason]
            yield from ended if len(ended) < len(reasons) else [(sa, ended[0][1] if ended else "it is idle")]


class Loading:
    """`refusals` has the reason for each tunnel that charon did not take, and is added to."""

    def __init__(
        self, name: str, strongswan: Strongswan, charon: Charon, refusals: dict[Tunnel, str]
    ) -> None:
        self._name, self._strongswan, self._charon, self._refusals = name, strongswan, charon, refusals

    def plan(self, tunnels: Iterable[Tunnel], bypasses: Mapping[str, Message], secret: bytes) -> list[Change]:
        charon, wanted = self._charon, connections(tunnels)
        loaded, loaded_keys, sas = charon.loaded(), charon.key_names(), charon.sas()
        keys = {name: key for name, each in wanted.items() if (key := each.key(secret))}
        unwanted_keys = [
            name
            for name in sorted(loaded_keys)
            if (owner := connection_of_key(name)) not in wanted
            or (owner in keys and keys[owner].name != name)
        ]
        changes = []
        # Before the connections that they stem from are replaced, or a crash would leave them for good.
        for sa, reason in _outdated_sas(sas, wanted, loaded, set(map(connection_of_key, unwanted_keys))):
            names = {child.name for child in sa.children} if isinstance(sa, IkeSa) else {sa.name}
            what = f"SA of {_ids(names) or 'no connection'}: {reason}"
            changes.append(Change("remove", TUNNEL, what, functools.partial(charon.terminate, sa)))
        changes += self._plan_dropping_stock_config(loaded, keys.values())
        removals, replaced = self._plan_removals(loaded, {*wanted, *bypasses}, unwanted_keys)
        additions = []
        if wanted and not loaded and not sas:
            # starter may have replaced a charon that died while no agent ran.
            flush = functools.partial(flush_kernel, self._name)
            additions.append(Change("add", TUNNEL, "a clean start", flush))
        # Before the tunnels' policies, which would otherwise take the router's own networks for a moment.
        for name in sorted(bypasses.keys() - loaded.keys()):
            load = functools.partial(charon.load, bypasses[name])
            additions.append(Change("add", TUNNEL, "bypass for what is not the peer's", load))
        for name, connection in wanted.items():
            key = keys.get(name)
            if loaded.get(name) != connection.children.keys() or (key and key.name not in loaded_keys):
                load = functools.partial(self._load, connection, key)
                additions.append(
                    Change("change" if name in loaded else "add", TUNNEL, _ids(connection.children), load)
                )
        return [*changes, *removals, *additions, *replaced]

    def _plan_removals(
        self, loaded: Mapping[str, set[str]], wanted: Collection[str], keys: Iterable[str]
    ) -> tuple[list[Change], list[Change]]:
        """What goes before the new is loaded, and what must serve until then."""
        early: list[Change] = []
        late: list[Change] = []
        found = [(name, _ids(loaded[name]), self._charon.unload) for name in loaded if name not in wanted]
        for name, what, unload in (*found, *((key, "a key", self._charon.unload_key) for key in keys)):
            run = functools.partial(unload, name)
            if name.startswith(_OLDER_PREFIX):
                what = f"the older config of {what}, but not its SAs"
                late.append(Change("remove", TUNNEL, what, run, effect="replace"))
            elif name.startswith(f"{PREFIX}bypass-"):
                late.append(Change("remove", TUNNEL, "an older bypass", run))
            elif name.startswith(PREFIX):
                early.append(Change("remove", TUNNEL, what, run))
        return early, late

    def _plan_dropping_stock_config(self, loaded: Iterable[str], keys: Iterable[Key]) -> list[Change]:
        def has_stock(names: Iterable[str]) -> bool:
            return not all(name.startswith((PREFIX, _OLDER_PREFIX)) for name in names)

        def drop() -> None:
            # An SA that is renewed meanwhile needs its key.
            for key in keys:
                with contextlib.suppress(Refused):
                    self._charon.load_key(key)
            self._strongswan.drop_stock_config(self._name)
            if self._strongswan.starter.pid() and not programs.until(
                lambda: not has_stock(self._charon.loaded()), TIMEOUT
            ):
                raise DataplaneError("starter does not take its connections back")

        if self._strongswan.has_stock_config() or (has_stock(loaded) and self._strongswan.starter.pid()):
            return [
                Change("remove", TUNNEL, "the stock agent's config, but not its SAs", drop, effect="replace")
            ]
        return []

    def _load(self, connection: Connection, key: Key | None) -> None:
        if key is None:
            raise DataplaneError("its key is unknown")
        try:
            self._charon.load_key(key)
        except Refused as refusal:
            self._refusals.update(dict.fromkeys(connection.tunnels.values(), str(refusal)))
            return
        try:
            self._charon.load(connection.config())
        except Refused:
            self._load_what_is_taken(connection, key)

    def _load_what_is_taken(self, connection: Connection, key: Key) -> None:
        """Find out which tunnels charon refuses, by giving it each alone under another name."""
        trial, taken = f"{PREFIX}trial", []
        for tunnel in connection.tunnels.values():
            (alone,) = connections([tunnel]).values()
            config = alone._replace(name=trial).config()
            for child in config[trial]["children"].values():
                child["start_action"] = "none"
            try:
                self._charon.load(config)
            except Refused as refusal:
                self._refusals[tunnel] = str(refusal)
            else:
                self._charon.unload(trial)
                taken.append(tunnel)
        for rest in connections(taken).values():
            self._charon.load(rest.config())
        if not taken:
            self._charon.unload_key(key.name)
