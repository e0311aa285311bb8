"""Routers for which the stock agent's iptables commits are on record (tools/record_stock_rules.py)."""

import re
import uuid
from pathlib import Path

RECORDS = Path(__file__).with_name("stock_rules")
HOST = "net1"
PUBLIC, PRIVATE = (str(uuid.UUID(int=number)) for number in (1, 2))
# By name: whether it is distributed, the external network's scope, and enable_snat.
VARIANTS = {
    "legacy": (False, PUBLIC, True),
    "legacy-no-snat": (False, PUBLIC, False),
    "legacy-unscoped": (False, None, True),
    "dvr": (True, PUBLIC, True),
    "dvr-unscoped": (True, None, True),
}
SERVED_PORTS = (7000, 7001)
# Protocol, ports and internal ports, of each guest's forwarded address.
FORWARDINGS = (
    ("tcp", "22:22", "7000:7000"),
    ("udp", "100:101", "7000:7001"),
    ("udp", "200:209", "7001:7001"),
)


class Scenario:
    """A network in each of two scopes and one in none. Each has a guest with and without a floating IP."""

    def __init__(self, neutron, variant):
        distributed, scope, enable_snat = VARIANTS[variant]
        self.variant = variant
        self.external = neutron.network("203.0.113.0/24", "2001:db8::/64", scopes={4: scope, 6: scope})
        self.networks = {
            name: neutron.network(
                f"10.1.{number}.0/24", f"2001:db8:{number}::/64", scopes={4: scope, 6: scope}
            )
            for number, (name, scope) in enumerate(
                {"private": PRIVATE, "public": PUBLIC, "plain": None}.items(), 1
            )
        }
        self.router = router = neutron.router(
            self.external,
            *self.networks.values(),
            hosts=[HOST],
            distributed=distributed,
            enable_snat=enable_snat,
        )
        for number, item in enumerate(
            [router, router.gateway, *router.interfaces, *router.active_snat_ports], 1
        ):
            if item in router.interfaces:
                router.snat_ports[_id(number)] = router.snat_ports.pop(item.id)
            item.id = _id(number)
        self.ports, self.floating, self.forwarded = {}, {}, {}
        for name, network in self.networks.items():
            self.ports[name] = neutron.port(network, HOST)
            self.ports[f"{name}-floating"] = neutron.port(network, HOST)
            self.floating[name] = router.add_floating_ip(self.ports[f"{name}-floating"])
            self.forwarded[name] = router.add_floating_ip()
            for protocol, ports, internal_ports in FORWARDINGS:
                rule = neutron.forward(
                    self.forwarded[name], protocol, ports, self.ports[name].ipv4, internal_ports
                )
                rule["versioned_object.data"]["id"] = _id(len(neutron.objects["PortForwarding"]))

    def commits(self):
        """In the stock agent's order: the namespace, `iptables` or `ip6tables`, and one table's lines."""
        text = (RECORDS / f"{self.variant}.rules").read_text()
        return re.findall(r"^# (\S+) (ip6?tables)\n(.*?^COMMIT\n)", text, re.DOTALL | re.MULTILINE)

    @property
    def namespaces(self):
        return list(dict.fromkeys(name for name, _, _ in self.commits()))


def _id(number):
    return f"{number:08x}-0000-0000-0000-000000000000"


def load(host, commits, backend):
    scripts = {}
    for name, program, lines in commits:
        scripts[name, program] = scripts.get((name, program), "") + lines
    for (name, program), script in scripts.items():
        host.namespace(name).run(f"{program}-{backend}-restore", "--noflush", stdin=script)
