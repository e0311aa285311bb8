"""The rules in the stock agent's chains that it cannot have written. They go with the chains."""

import re
from collections.abc import Iterator, Mapping

from l3agent.dataplane.stock.iptables import PREFIX, Saved
from l3agent.state.nat import NatAndScopes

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


def among(tables: Mapping[str, Saved], nat: NatAndScopes) -> Iterator[str]:
    """Also a translation of an address that the router does not have, and that may be added by hand."""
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
