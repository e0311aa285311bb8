"""Tunnels as VICI takes them.

Each name holds a digest of the settings. So charon itself tells whether what it has loaded, and each SA, is
up to date, and no file must remember that.
"""

import hashlib
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from l3agent.model.values import encode_text
from l3agent.state.tunnels import Ike, Tunnel

IKE_PREFIX = "ike-"
# Seconds before its end at which an SA is renewed, as under the stock agent.
_MARGIN = 180

Message = dict[str, Any]


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(value, enc_hook=encode_text)).hexdigest()[:12]


def tunnel_id(child: str) -> str:
    """The stock agent names a child by that alone, and finds it at the start of ours."""
    return child.partition("_")[0]


class Connection(NamedTuple):
    """One IKE SA's worth. As a responder, charon looks for a child only in the first that fits the peer."""

    name: str
    ike: Ike
    # By name.
    children: dict[str, Tunnel]

    def key(self) -> Message:
        owners = [str(self.ike.local_id), str(self.ike.peer_id)]
        return {
            "id": self.name,
            "type": "IKE",
            "data": self.ike.key.encode(errors="surrogatepass"),
            "owners": owners,
        }

    def config(self) -> Message:
        ike, margin = self.ike, _margin(self.ike.lifetime)
        return {
            self.name: {
                "version": ike.version,
                "local_addrs": [str(ike.local_address)],
                "remote_addrs": [str(ike.peer_address)],
                "proposals": list(ike.proposals),
                "aggressive": "yes" if ike.aggressive else "no",
                "mobike": "no",
                # Otherwise, if both ends begin at once, one may silently drop the SA that the other uses.
                "unique": "never",
                "rekey_time": ike.lifetime - margin,
                "over_time": margin,
                "dpd_delay": ike.dpd_interval,
                "dpd_timeout": ike.dpd_timeout,
                "local": {"auth": "psk", "id": str(ike.local_id)},
                "remote": {"auth": "psk", "id": str(ike.peer_id)},
                "children": {name: _child(tunnel) for name, tunnel in self.children.items()},
            }
        }


def _margin(lifetime: int) -> int:
    return min(_MARGIN, lifetime // 4)


def _child(tunnel: Tunnel) -> Message:
    return {
        f"{tunnel.protocol}_proposals": list(tunnel.proposals),
        "local_ts": list(map(str, tunnel.local_prefixes)),
        "remote_ts": list(map(str, tunnel.peer_prefixes)),
        "rekey_time": tunnel.lifetime - _margin(tunnel.lifetime),
        "life_time": tunnel.lifetime,
        "dpd_action": tunnel.dpd_action,
        "start_action": "trap" if tunnel.initiates else "none",
    }


def _children(tunnel: Tunnel) -> list[Tunnel]:
    if tunnel.ike.version == 2:
        return [tunnel]
    # IKEv1 negotiates one prefix of each side.
    pairs = itertools.product(tunnel.local_prefixes, tunnel.peer_prefixes)
    return [
        replace(tunnel, local_prefixes=(a,), peer_prefixes=(b,)) for a, b in pairs if a.version == b.version
    ]


def connections(tunnels: Iterable[Tunnel]) -> dict[str, Connection]:
    found: dict[str, Connection] = {}
    for tunnel in tunnels:
        name, digest = IKE_PREFIX + _digest(tunnel.ike), _digest(tunnel)
        children = {f"{tunnel.id}_{digest}_{number}": child for number, child in enumerate(_children(tunnel))}
        found.setdefault(name, Connection(name, tunnel.ike, {})).children.update(children)
    return found
