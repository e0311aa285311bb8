"""Tunnels as VICI takes them.

Each name holds a digest of the settings. So charon itself tells whether what it has loaded, and each SA, is
up to date, and no file must remember that. Names are in charon's log, so a key goes only into its own name,
mixed with a secret.
"""

import hashlib
import hmac
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from l3agent.features.vpn.state import VPN_BYPASS_MARK, Bypass, Ike, Tunnel
from l3agent.model.values import Cidr, encode_text
from l3agent.state.network import ROUTER_MARKS

# Of the names of all that we load.
PREFIX = "vpn-"
# Seconds before its end at which an SA is renewed, as under the stock agent.
_MARGIN = 180
# A payload holds no more selectors.
_MOST_SELECTORS = 255
# charon repeats a request five times, and waits 1.8 times as long after each.
_LONGEST_FIRST_WAIT, _WAITS = 4, sum(1.8**number for number in range(6))

Message = dict[str, Any]


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(value, enc_hook=encode_text)).hexdigest()[:12]


def tunnel_id(child: str) -> str:
    """The stock agent names a child by that alone, and finds it at the start of ours."""
    return child.partition("_")[0]


class Key(NamedTuple):
    name: str
    ike: Ike

    def message(self) -> Message:
        data = (self.ike.key or "").encode(errors="surrogatepass")
        owners = [str(self.ike.local_id), str(self.ike.peer_id)]
        return {"id": self.name, "type": "IKE", "data": data, "owners": owners}


def connection_of_key(name: str) -> str:
    return name.partition("_")[0]


class Child(NamedTuple):
    tunnel: Tunnel
    # None for the child that has all of an IKEv2 tunnel's prefixes.
    pair: tuple[Cidr, Cidr] | None

    def config(self) -> Message:
        tunnel = self.tunnel
        local, peer = (
            ([prefix] for prefix in self.pair) if self.pair else (tunnel.local_prefixes, tunnel.peer_prefixes)
        )
        return {
            f"{tunnel.protocol}_proposals": [tunnel.proposal.text],
            "local_ts": list(map(str, local)),
            "remote_ts": list(map(str, peer)),
            "rekey_time": tunnel.lifetime - _margin(tunnel.lifetime),
            "life_time": tunnel.lifetime,
            "dpd_action": tunnel.dpd_action if self.pair or tunnel.dpd_action == "restart" else "clear",
            # SAs that stem from one trap cannot be told apart by the kernel, so each pair has its own.
            "start_action": "trap" if tunnel.initiates and self.pair else "none",
        }


def _children(tunnel: Tunnel) -> dict[str, Child]:
    """One for each pair, as IKEv1 and libreswan need. IKEv2 has one more, with all prefixes."""
    name = f"{tunnel.id}_{_digest(replace(tunnel, ike=replace(tunnel.ike, key=None)))}"
    found = {f"{name}_{number}": Child(tunnel, pair) for number, pair in enumerate(tunnel.pairs)}
    fits = max(len(tunnel.local_prefixes), len(tunnel.peer_prefixes)) <= _MOST_SELECTORS
    return found | (
        {f"{name}_all": Child(tunnel, None)} if tunnel.ike.version == 2 and len(found) > 1 and fits else {}
    )


class Connection(NamedTuple):
    """One IKE SA's worth. As a responder, charon looks for a child only in the first that fits the peer."""

    name: str
    ike: Ike
    # By name.
    children: dict[str, Child]

    @property
    def tunnels(self) -> dict[str, Tunnel]:
        return {child.tunnel.id: child.tunnel for child in self.children.values()}

    def key(self, secret: bytes) -> Key | None:
        if self.ike.key is None:
            return None
        digest = hmac.new(secret, self.ike.key.encode(errors="surrogatepass"), "sha256").hexdigest()[:12]
        return Key(f"{self.name}_{digest}", self.ike)

    def config(self) -> Message:
        ike, margin = self.ike, _margin(self.ike.lifetime)
        return {
            self.name: {
                "version": ike.version,
                "local_addrs": [str(ike.local_address)],
                "remote_addrs": [str(ike.peer_address)],
                "proposals": [ike.proposal.text],
                "aggressive": "yes" if ike.aggressive else "no",
                "mobike": "no",
                # Otherwise, if both ends begin at once, one may silently drop the SA that the other uses.
                "unique": "never",
                "rekey_time": ike.lifetime - margin,
                "over_time": margin,
                "dpd_delay": ike.dpd_interval,
                # A second is left for telling the server.
                "dpd_timeout": max(ike.dpd_timeout - 1, ike.dpd_interval + 1) if ike.dpd_timeout else 0,
                "local": {"auth": "psk", "id": str(ike.local_id)},
                "remote": {"auth": "psk", "id": str(ike.peer_id)},
                "children": {name: child.config() for name, child in self.children.items()},
            }
        }


def _margin(lifetime: int) -> int:
    return min(_MARGIN, lifetime // 4)


def connections(tunnels: Iterable[Tunnel]) -> dict[str, Connection]:
    found: dict[str, Connection] = {}
    for tunnel in tunnels:
        name = PREFIX + _digest(replace(tunnel.ike, key=None))
        found.setdefault(name, Connection(name, tunnel.ike, {})).children.update(_children(tunnel))
    return found


def bypass_connections(bypasses: Iterable[Bypass]) -> dict[str, Message]:
    """A connection for each bypass, by name. It only installs policies."""
    found = {}
    for bypass in bypasses:
        name, mark = f"{PREFIX}bypass-{_digest(bypass)}", f"{VPN_BYPASS_MARK}/{ROUTER_MARKS}"
        child = {
            "mode": "pass",
            "start_action": "trap",
            "local_ts": list(map(str, bypass.local)),
            "remote_ts": list(map(str, bypass.remote)),
            **({"mark_in": mark, "mark_out": mark} if bypass.is_marked else {}),
        }
        # No peer has this address, so none is ever given the connection.
        found[name] = {name: {"remote_addrs": ["127.0.0.1"], "children": {name: child}}}
    return found


def tuning(tunnels: Iterable[Tunnel]) -> str:
    """charon's settings. It gives up on a peer when its repeats run out, so they must fit `dpd_timeout`."""
    times = (ike.dpd_timeout - ike.dpd_interval - 1 for tunnel in tunnels if (ike := tunnel.ike).dpd_timeout)
    first_wait = min([_LONGEST_FIRST_WAIT, *(max(seconds, 1) / _WAITS for seconds in times)])
    return f"""charon {{
    retransmit_timeout = {first_wait:.3f}
    retransmit_base = 1.8
    retransmit_tries = 5
    # libreswan begins the quick modes for all pairs at once.
    max_ikev1_exchanges = 1000
}}
"""
