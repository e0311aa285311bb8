"""From the API's words to strongSwan's."""

import re
from collections.abc import Container, Iterator
from typing import Literal, NamedTuple

from l3agent.features.vpn.services import Connection, Policy, Settings
from l3agent.model.values import IP, Label, Secret
from l3agent.state.tunnels import Ike, Tunnel

_AES = re.compile(r"aes-(128|192|256)(?:-(ctr)|-([cg]cm)-(8|12|16))?")
_LONGEST, _DEFAULT_LIFETIME = 2**31 - 1, 3600


class Unusable(Exception):
    """The text says why."""


class _Algorithm(NamedTuple):
    # In a proposal, and in charon's list of what it implements.
    keyword: str
    name: str


_INTEGRITY = {
    "sha1": _Algorithm("sha1", "HMAC_SHA1_96"),
    **{f"sha{n}": _Algorithm(f"sha{n}", f"HMAC_SHA2_{n}_{n // 2}") for n in (256, 384, 512)},
    "aes-xcbc": _Algorithm("aesxcbc", "AES_XCBC_96"),
    "aes-cmac": _Algorithm("aescmac", "AES_CMAC_96"),
}
_MODP = {2: 1024, 5: 1536, 14: 2048, 15: 3072, 16: 4096, 17: 6144, 18: 8192}
_SUBGROUPS = {22: (1024, 160), 23: (2048, 224), 24: (2048, 256)}
_ECP, _BRAINPOOL = {19: 256, 20: 384, 21: 521, 25: 192, 26: 224}, {27: 224, 28: 256, 29: 384, 30: 512}
_GROUPS = {
    **{f"group{n}": _Algorithm(f"modp{bits}", f"MODP_{bits}") for n, bits in _MODP.items()},
    **{f"group{n}": _Algorithm(f"modp{a}s{b}", f"MODP_{a}_{b}") for n, (a, b) in _SUBGROUPS.items()},
    **{f"group{n}": _Algorithm(f"ecp{bits}", f"ECP_{bits}") for n, bits in _ECP.items()},
    **{f"group{n}": _Algorithm(f"ecp{bits}bp", f"ECP_{bits}_BP") for n, bits in _BRAINPOOL.items()},
    "group31": _Algorithm("curve25519", "CURVE_25519"),
}
# The peer's half of `restart-by-peer` is not ours to see to.
_DPD_ACTIONS: dict[str, Literal["clear", "trap", "restart"]] = {
    "clear": "clear",
    "disabled": "clear",
    "hold": "trap",
    "restart": "restart",
    "restart-by-peer": "restart",
}


def _cipher(text: str) -> _Algorithm:
    if text == "3des":
        return _Algorithm("3des", "3DES_CBC")
    if not (found := _AES.fullmatch(text)):
        raise Unusable(f"the cipher {text!a:.40} is unknown")
    bits, counter, combined, tag = found.groups("")
    return _Algorithm(
        f"aes{bits}{counter}{combined}{tag}", f"AES_{counter or combined or 'cbc'}_{tag}".upper().rstrip("_")
    )


def _algorithms(policy: Policy) -> tuple[_Algorithm, _Algorithm, _Algorithm]:
    for text, known in ((policy.auth_algorithm, _INTEGRITY), (policy.pfs, _GROUPS)):
        if text not in known:
            raise Unusable(f"the algorithm {text!a:.40} is unknown")
    return _cipher(policy.encryption_algorithm), _INTEGRITY[policy.auth_algorithm], _GROUPS[policy.pfs]


def _authenticates_too(cipher: _Algorithm) -> bool:
    return "cm" in cipher.keyword


def _seconds(value: int) -> int:
    return min(max(value, 0), _LONGEST)


def _lifetime(policy: Policy) -> int:
    return _seconds(policy.lifetime_value) if policy.lifetime_units == "seconds" else _DEFAULT_LIFETIME


def _addresses(settings: Settings, gateway: Container[IP]) -> tuple[IP, IP]:
    try:
        peer = IP(settings.peer_address)
    except ValueError as error:
        raise Unusable(f"its peer: {error}") from None
    try:
        local = IP(settings.external_ip or "")
    except ValueError:
        raise Unusable(f"its service has no IPv{peer.version} address") from None
    if local not in gateway:
        raise Unusable(f"the gateway no longer has the service's address {local}: make the service anew")
    return local, peer


def deviations(settings: Settings) -> Iterator[str]:
    """The options that do not take effect as they are, though the tunnel can work."""
    ike, child = settings.ikepolicy, settings.ipsecpolicy
    if child.transform_protocol == "ah-esp":
        yield "strongSwan cannot combine AH and ESP, so it uses ESP alone"
    if child.encapsulation_mode != "tunnel":
        yield "transport mode cannot carry other hosts' packets, so it uses tunnel mode"
    if {ike.lifetime_units, child.lifetime_units} != {"seconds"}:
        yield f"a lifetime that is not in seconds is taken as {_DEFAULT_LIFETIME} s"
    if ike.phase1_negotiation_mode == "aggressive" and ike.ike_version != "v2":
        yield "strongSwan initiates in aggressive mode, but answers in it only if its settings allow that"


def tunnel(connection: Connection, gateway: Container[IP], *, strict: bool) -> Tunnel:
    """Without the key it has an empty one."""
    if (settings := connection.settings) is None:
        raise Unusable(connection.objection)
    if not connection.pairs():
        raise Unusable("its prefixes are not of one family")
    if settings.dpd_action not in _DPD_ACTIONS:
        raise Unusable(f"the DPD action {settings.dpd_action!a:.40} is unknown")
    local, peer = _addresses(settings, gateway)
    ike, (cipher, integrity, group) = _algorithms(settings.ikepolicy), _algorithms(settings.ipsecpolicy)
    is_v2, is_ah = settings.ikepolicy.ike_version == "v2", settings.ipsecpolicy.transform_protocol == "ah"
    if _authenticates_too(ike[0]) and not is_v2:
        raise Unusable("CCM and GCM in an IKE policy need IKEv2")
    child = (
        (integrity, group)
        if is_ah
        else (cipher, group)
        if _authenticates_too(cipher)
        else (cipher, integrity, group)
    )

    def proposals(algorithms: tuple[_Algorithm, ...]) -> tuple[str, ...]:
        return "-".join(each.keyword for each in algorithms), *(() if strict else ("default",))

    initiates = settings.initiator != "response-only"
    return Tunnel(
        connection.id,
        Ike(
            2 if is_v2 else 1,
            local,
            peer,
            settings.local_id or Label(local),
            settings.peer_id,
            settings.psk or Secret(),
            proposals(ike),
            _lifetime(settings.ikepolicy),
            aggressive=not is_v2 and settings.ikepolicy.phase1_negotiation_mode == "aggressive",
            dpd_interval=0 if settings.dpd_action == "disabled" else _seconds(settings.dpd_interval),
            dpd_timeout=_seconds(settings.dpd_timeout),
        ),
        "ah" if is_ah else "esp",
        proposals(child),
        _lifetime(settings.ipsecpolicy),
        connection.local_prefixes,
        connection.peer_prefixes,
        initiates,
        _DPD_ACTIONS[settings.dpd_action] if initiates else "clear",
        tuple(dict.fromkeys(each.name for each in (*ike, group))),
    )
