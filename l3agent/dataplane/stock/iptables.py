"""Finds, reads and removes the stock agent's iptables chains, under either backend."""

import ctypes
import dataclasses
import os
import re
import shutil
import socket
import struct
import subprocess
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from l3agent.dataplane.linux.netns import Entered
from l3agent.dataplane.nftables.session import NetfilterSocket
from l3agent.errors import DataplaneError
from l3agent.model.values import Version
from l3agent.state.nat import NatAndScopes

PREFIX = "neutron-l3-agent-"
# Every Neutron agent hangs its chains from these, the metering agent too.
_SHARED = ("neutron-filter-top", "neutron-postrouting-bottom")
# Tables are committed one by one. Filter and nat rules need the marks that mangle sets.
_REMOVAL_ORDER = ("filter", "nat", "raw", "mangle")
_TIMEOUT_SECONDS = 30
_GET_INFO, _GET_ENTRIES = 64, 65
_INFO = struct.Struct("=32sI5I5III")
_ENTRIES = struct.Struct("=32sI4x")
_FAMILIES: dict[Version, tuple[int, int, str]] = {
    4: (socket.AF_INET, socket.IPPROTO_IP, "ip"),
    6: (socket.AF_INET6, socket.IPPROTO_IPV6, "ip6"),
}
_libc = ctypes.CDLL(None, use_errno=True)
TRANSLATED = re.compile(r"-d ([0-9.]+)/32 .*-j DNAT |-j SNAT --to-source ([0-9.]+)")
_USUAL_PROXY_PORT = 9697
_DEVICE = r"(! )?-[io] (qr|qg|sg|fg|rfp|fpr)-\S+"
_MARKED = r"-m (conn)?mark (! )?--mark \S+"
_PORT = r"-p \w+ -m \w+ --dport \S+"
_STATE = r"-m (state --state|conntrack --ctstate) \S+"
# Without comments, and without the prefix of the chains' names.
_WRITTEN_BY_STOCK = re.compile(
    "|".join(
        (
            rf"\S+ (-s \S+/32 |-d \S+/128 )?({_DEVICE} )*-j @\S+",
            rf"(scope|mark|floatingip|float-snat) (-d \S+ )?({_DEVICE} )?-j MARK .*",
            rf"\S+ ({_DEVICE} )?{_MARKED} -j CONNMARK .*",
            rf"scope ({_DEVICE} )?{_MARKED} -j DROP",
            rf"(INPUT|snat) ({_DEVICE} )?{_MARKED} -j ACCEPT",
            r"INPUT -p tcp -m tcp --dport (?P<proxy_port>\d+) -j DROP",
            r"PREROUTING -d \S+ -i qr-\+ -p tcp -m tcp --dport 80 -j (MARK|REDIRECT) .*",
            rf"(PREROUTING|OUTPUT) -d \S+/32 ({_DEVICE} )?-j DNAT .*",
            rf"POSTROUTING ({_DEVICE} )+-m conntrack ! --ctstate DNAT -j ACCEPT",
            rf"(float-snat -s \S+/32|snat {_DEVICE}|snat {_MARKED} {_STATE}) -j SNAT .*",
            r"PREROUTING -j (CT --notrack|NOTRACK)",
            # The extensions'. A firewall group's own chains can hold anything.
            rf"pf-\S+ -d \S+/32 {_PORT} -j DNAT .*",
            rf"cth-\S+ {_PORT} -j CT --helper \S+",
            rf"NDP (-d \S+ )?{_DEVICE} -j (ACCEPT|DROP)",
            rf"FORWARD -d \S+ {_DEVICE} -j @NDP",
            r"POSTROUTING -s \S+ -d \S+ -m policy --dir out --pol ipsec -j ACCEPT",
            r"([io]v[46]\w+|fwaas-\S+|accepted|dropped|rejected) .*",
        )
    )
)
_COMMENT = re.compile(r'-m comment --comment ("(\\.|[^"\\])*"|\S+) ')


class Backend(NamedTuple):
    version: Version
    kind: Literal["legacy", "nft"]

    def __str__(self) -> str:
        return f"{_FAMILIES[self.version][2]}tables-{self.kind}"


@dataclasses.dataclass(slots=True)
class Saved:
    """One table of `iptables-save`. Rules are without their `-A`."""

    chains: list[str] = dataclasses.field(default_factory=list)
    rules: list[str] = dataclasses.field(default_factory=list)
    # The chains whose policy is DROP.
    dropping: list[str] = dataclasses.field(default_factory=list)


def legacy_tables(version: Version) -> list[bytes]:
    """Asking for a table that is not listed here would make it."""
    try:
        with open(f"/proc/thread-self/net/{_FAMILIES[version][2]}_tables_names", "rb", buffering=0) as file:
            return file.read(4096).split()
    except FileNotFoundError:
        return []


def _legacy_has_stock(version: Version) -> bool:
    (family, level, _), names = _FAMILIES[version], legacy_tables(version)
    if not names:
        return False
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        for name in names:
            size = _INFO.unpack(_query(probe, level, _GET_INFO, name.ljust(_INFO.size, b"\0")))[-1]
            try:
                entries = _query(probe, level, _GET_ENTRIES, _ENTRIES.pack(name, size) + bytes(size))
            except BlockingIOError:
                # The table was replaced between the two calls. Its saved text will tell.
                return True
            if PREFIX.encode() in entries:
                return True
    return False


def _query(probe: socket.socket, level: int, option: int, question: bytes) -> bytes:
    """Python's getsockopt cannot hand data in."""
    buffer = ctypes.create_string_buffer(question, len(question))
    length = ctypes.c_uint(len(question))
    if _libc.getsockopt(probe.fileno(), level, option, buffer, ctypes.byref(length)) < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"read iptables: {os.strerror(code)}")
    return buffer.raw


def in_legacy(inside: Entered) -> list[Backend]:
    """The backends that hold stock chains. Finding them runs no program."""
    inside.verify()
    return [Backend(version, "legacy") for version in _FAMILIES if _legacy_has_stock(version)]


def in_nft(netlink: NetfilterSocket) -> list[Backend]:
    return [
        Backend(version, "nft")
        for version, (family, _, _) in _FAMILIES.items()
        if any(name.startswith(PREFIX.encode()) for name in netlink.chain_names(family))
    ]


def _run(inside: Entered, program: str, *arguments: str, text: str = "") -> str:
    inside.verify()
    path = shutil.which(program, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if path is None:
        raise DataplaneError(
            f"{program} is needed for the stock agent's rules", "install the iptables package"
        )
    try:
        done = subprocess.run(
            [path, *arguments],
            input=text,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise DataplaneError(f"{program} did not end within {_TIMEOUT_SECONDS} s") from None
    if done.returncode:
        raise DataplaneError(f"{program} failed: {' '.join(done.stderr.split())[:300]}")
    return done.stdout


def parse(text: str) -> dict[str, Saved]:
    tables: dict[str, Saved] = {}
    table = Saved()
    for line in text.splitlines():
        if line.startswith("*"):
            table = tables.setdefault(line[1:], Saved())
        elif line.startswith(":"):
            chain, policy, *_ = line[1:].split()
            table.chains.append(chain)
            table.dropping += [chain] if policy == "DROP" else []
        elif line.startswith("-A "):
            table.rules.append(line[3:])
    return tables


def save(inside: Entered, backend: Backend) -> dict[str, Saved]:
    return parse(_run(inside, f"{backend}-save"))


def _target(rule: str) -> str | None:
    *_, option, target = "", *rule.split()
    return target if option in ("-j", "-g") else None


def removal(tables: dict[str, Saved]) -> str:
    """Commands for `iptables-restore --noflush`, which leaves the others' rules and counters alone."""
    lines = []
    for name in _REMOVAL_ORDER:
        table = tables.get(name, Saved())
        going = [chain for chain in table.chains if chain.startswith(PREFIX)]
        if not going:
            continue
        rules = [(rule.split()[0], _target(rule), rule) for rule in table.rules]
        used = {chain for chain, target, _ in rules if target not in going}
        going += (chain for chain in _SHARED if chain in table.chains and chain not in used)
        lines.append(f"*{name}")
        lines += (f"-D {rule}" for chain, target, rule in rules if target in going and chain not in going)
        lines += (f"-F {chain}" for chain in going)
        lines += (f"-X {chain}" for chain in going)
        lines.append("COMMIT")
    return "".join(f"{line}\n" for line in lines)


def remove(inside: Entered, backend: Backend, tables: dict[str, Saved]) -> None:
    _run(inside, f"{backend}-restore", "--noflush", "--wait", "10", text=removal(tables))


def foreign_rules_among(tables: Mapping[str, Saved], nat: NatAndScopes) -> Iterator[str]:
    """The rules in the stock chains that stock does not write, or that have a strange address."""
    public = {*(ip.address for ip in nat.floating), nat.gateway and nat.gateway.address}
    proxy_port = nat.metadata.port if nat.metadata else _USUAL_PROXY_PORT
    for name, table in tables.items():
        for rule in (rule for rule in table.rules if rule.startswith(PREFIX)):
            plain = _COMMENT.sub("", rule).removeprefix(PREFIX).replace(PREFIX, "@")
            shape, translated = _WRITTEN_BY_STOCK.fullmatch(plain), TRANSLATED.search(plain)
            is_unknown = (
                translated and not plain.startswith("pf-") and (translated[1] or translated[2]) not in public
            )
            port = shape and shape["proxy_port"]
            if not shape or is_unknown or (port and int(port) != proxy_port):
                yield f"-t {name} -A {rule}"
