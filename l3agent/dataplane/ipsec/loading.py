"""Brings what one charon has loaded, and its SAs, in line with the wanted tunnels."""

import contextlib
import functools
from collections.abc import Iterator, Mapping

from l3agent.dataplane.change import Change
from l3agent.dataplane.daemons import programs
from l3agent.dataplane.daemons.strongswan import Strongswan, flush_kernel
from l3agent.dataplane.ipsec.charon import PATIENCE, Charon, ChildSa, IkeSa, Refused
from l3agent.dataplane.ipsec.connections import IKE_PREFIX, Connection, tunnel_id
from l3agent.errors import DataplaneError


def _ids(children: Mapping[str, object] | set[str]) -> str:
    """For the log, which must not have the digests: they are made of the key too."""
    return ", ".join(sorted(set(map(tunnel_id, children))))


def _outdated_sas(
    sas: list[IkeSa], wanted: Mapping[str, Connection], loaded: Mapping[str, set[str]]
) -> Iterator[IkeSa | ChildSa]:
    """An SA of the stock agent's has no digest. It stays until its tunnel is changed under us."""
    children = {child for connection in wanted.values() for child in connection.children}
    ours = (child for name, known in loaded.items() if name.startswith(IKE_PREFIX) for child in known)
    changed = {tunnel_id(child) for child in ours if child not in children}
    good = children | (set(map(tunnel_id, children)) - changed)
    for sa in sas:
        if sa.name in wanted or (
            not sa.name.startswith(IKE_PREFIX) and any(c.name in good for c in sa.children)
        ):
            yield from (child for child in sa.children if child.name not in good)
        # A responder learns its connection only from the peer's id.
        elif sa.name.startswith(IKE_PREFIX) or not sa.is_half_open:
            yield sa


class Loading:
    """`refusals` is by child, and is added to. What it names is not tried again."""

    def __init__(self, name: str, strongswan: Strongswan, charon: Charon, refusals: dict[str, str]) -> None:
        self._name, self._strongswan, self._charon, self._refusals = name, strongswan, charon, refusals

    def plan(self, wanted: Mapping[str, Connection]) -> list[Change]:
        charon = self._charon
        loaded, keys, sas = charon.loaded(), charon.key_names(), charon.sas()
        wanted = {
            name: one for name, one in wanted.items() if not one.children.keys() <= self._refusals.keys()
        }
        changes = []
        # Before the connections that they stem from are replaced, or a crash would leave them for good.
        for sa in _outdated_sas(sas, wanted, loaded):
            names = {child.name for child in sa.children} if isinstance(sa, IkeSa) else {sa.name}
            what = f"SA of {_ids(names) or 'no connection'}"
            changes.append(Change("remove", "tunnel", what, functools.partial(charon.terminate, sa)))
        stock = {name for name in loaded if not name.startswith(IKE_PREFIX)}
        if self._strongswan.has_stock_config() or (stock and self._strongswan.starter.pid()):
            drop = functools.partial(self._drop_stock_config, wanted)
            changes.append(
                Change(
                    "remove", "tunnel", "the stock agent's config, but not its SAs", drop, effect="replace"
                )
            )
        for name in sorted(({*loaded, *keys} - stock) - wanted.keys()):
            what = _ids(loaded.get(name, set())) or "a key"
            changes.append(
                Change("remove", "tunnel", what, functools.partial(self._unload, name, name in loaded))
            )
        is_fresh = not loaded and not sas
        for name, connection in wanted.items():
            if loaded.get(name) != connection.children.keys() or name not in keys:
                load = functools.partial(self._load, connection, flush=is_fresh)
                changes.append(
                    Change("change" if name in loaded else "add", "tunnel", _ids(connection.children), load)
                )
                is_fresh = False
        return changes

    def _drop_stock_config(self, wanted: Mapping[str, Connection]) -> None:
        # An SA that is renewed meanwhile needs its key.
        for connection in wanted.values():
            with contextlib.suppress(Refused):
                self._charon.load_key(connection)
        self._strongswan.drop_stock_config(self._name)
        if self._strongswan.starter.pid() and not programs.until(
            lambda: all(name.startswith(IKE_PREFIX) for name in self._charon.loaded()), PATIENCE
        ):
            raise DataplaneError("starter does not take its connections back")

    def _unload(self, name: str, is_loaded: bool) -> None:
        if is_loaded:
            self._charon.unload(name)
        self._charon.unload_key(name)

    def _load(self, connection: Connection, *, flush: bool) -> None:
        if flush:
            # starter may have replaced a charon that died while no agent ran.
            flush_kernel(self._name)
        try:
            self._charon.load_key(connection)
            self._charon.load(connection)
        except Refused as refusal:
            self._refusals.update(dict.fromkeys(connection.children, str(refusal)))
            self._charon.unload_key(connection.name)
