"""Odd things that a tenant might ask for. Neutron's own validators say which of them are legal."""

import netaddr
from neutron_lib import constants, exceptions
from neutron_lib.api import validators
from neutron_lib.api.definitions import floating_ip_port_forwarding, l3_conntrack_helper

# None of these covers an address that the tests probe, unless it is a subnet of the router.
_DESTINATIONS = [
    "10.8.0.0/16",
    "10.8.0.0/255.255.0.0",
    "10.9.0.0/0.0.255.255",
    "10.10.0.0/016",
    "10.11.0.0/+16",
    "10.12.0.0/1_6",
    "10.13.0.7/32",
    "10.14.0.1/16",
    "10.15/16",
    "0.0.0.0/1",
    "0.0.0.0/32",
    "0.0.0.0/8",
    "127.0.0.0/8",
    "224.0.0.0/4",
    "224.0.0.18/32",
    "240.0.0.0/4",
    "255.255.255.255/32",
    "169.254.0.0/16",
    "169.254.0.0/24",
    "169.254.192.0/18",
    "169.254.192.0/24",
    "169.254.64.0/18",
    "169.254.64.0/31",
    "2001:DB8:AA::/48",
    "2001:0db8:00ab:0:0:0:0:0/64",
    "2001:db8:ac::/ffff:ffff:ffff::",
    "8000::/1",
    "::/128",
    "::1/128",
    "::ffff:0:0/96",
    "::ffff:10.0.0.0/104",
    "64:ff9b::/96",
    "fe80::/10",
    "fe80::/64",
    "fe80::1/128",
    "ff00::/8",
    "ff02::1/128",
]
_SUBNETS = [
    "0.0.0.0/24",
    "0.9.0.0/16",
    "127.9.0.0/24",
    "224.9.0.0/24",
    "240.9.0.0/24",
    "255.255.255.252/30",
    "169.254.0.0/24",
    "169.254.192.0/24",
    "169.254.100.0/30",
    "10.200.0.0/30",
    "100.64.0.0/10",
    "fe80::/64",
    "fe80:1::/64",
    "fec0::/64",
    "ff05::/64",
    "::ffff:a00:0/120",
    "2001:db8:bb::/126",
    "2001:db8:bc::/48",
]
_PAIRS = [
    "0.0.0.0/0",
    "::/0",
    "0.0.0.0",
    "224.0.0.18",
    "224.0.0.1",
    "255.255.255.255",
    "127.0.0.1",
    "10.77.0.0/24",
    "10.77.0.9/32",
    "::",
    "::1",
    "ff02::1",
    "FF02::2/128",
    "2001:DB8:77::9",
    "2001:db8:77::a/ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff",
    "::ffff:10.0.0.1",
]
_MACS = [
    "fa:16:3e:aa:00:01",
    "FA-16-3E-AA-00-02",
    "fa16.3eaa.0003",
    "fa163eaa0004",
    "a:1:3:a:0:5",
    "01:00:5e:00:00:12",
]
_PORTS = [
    "1",
    "22",
    "65535",
    "1:65535",
    "1:65534",
    "2:65535",
    "3000:3001",
    "3001:3004",
    "9000:9003",
    "9000:9000",
    "0",
    "70000",
]
_HELPERS = ["ftp", "tftp", "sip", "amanda", "Q.931", "nosuch", "two words", 'x" drop', "x" * 64]
_QOS_RULES = [
    *(
        ("QosBandwidthLimitRule", {"max_kbps": kbps, "max_burst_kbps": burst, "direction": direction})
        for kbps in (0, 100_000, 2**31 - 1)
        for burst in (0, 1, 2**31 - 1)
        for direction in ("ingress", "egress")
    ),
    ("QosPacketRateLimitRule", {"max_kpps": 1, "direction": "egress"}),
    ("QosDscpMarkingRule", {"dscp_mark": 8}),
    ("QosMinimumBandwidthRule", {"min_kbps": 1, "direction": "egress"}),
]


def _passes(rules, value):
    try:
        return not any(validators.get_validator(name)(value, rule) for name, rule in rules.items())
    except exceptions.InvalidInput:
        return False


def _parameters(definition):
    (resource,) = definition.SUB_RESOURCE_ATTRIBUTE_MAP.values()
    return resource["parameters"]


class Oddities:
    def __init__(self, random):
        self._random = random

    def _some(self, choices, most):
        return self._random.sample(choices, self._random.randint(1, most))

    def subnets(self):
        return [cidr for cidr in self._some(_SUBNETS, 4) if _passes({"type:subnet": None}, cidr)]

    def routes(self, subnets, own_addresses):
        """The server also wants each next hop on a subnet of the router, and not on its own ports."""
        networks = list(map(netaddr.IPNetwork, subnets))
        hops = [str(net[place]) for net in networks for place in (0, 2, -2, -1)]
        hops = [hop for hop in hops if hop not in own_addresses]
        routes = [
            {"destination": destination, "nexthop": nexthop}
            for destination in self._some([*_DESTINATIONS, *subnets], 20)
            for nexthop in self._some(hops, 4)
            if (":" in destination) == (":" in nexthop) or self._random.random() < 0.1
        ]
        return [route for route in routes if _passes({"type:hostroutes": None}, [route])][:30]

    def address_pairs(self):
        pairs = [
            {"ip_address": ip, "mac_address": self._random.choice(_MACS)} for ip in self._some(_PAIRS, 8)
        ]
        return [
            pair
            for pair in pairs
            if _passes(
                {"type:subnet" if "/" in pair["ip_address"] else "type:ip_address": None}, pair["ip_address"]
            )
            and _passes({"type:mac_address": None}, pair["mac_address"])
        ]

    def forwardings(self):
        """Each field is valid alone. Updates can bring about any mix of them."""
        rules = _parameters(floating_ip_port_forwarding)["protocol"]["validate"]
        protocols = ["tcp", "tcp", "udp", "udp", *self._some(sorted(constants.IPTABLES_PROTOCOL_MAP), 4)]
        ranges = [ports for ports in _PORTS if _passes({"type:port_range": [1, 65535]}, ports)]
        return [
            {
                "protocol": protocol,
                "external_port_range": self._random.choice(ranges),
                "internal_port_range": self._random.choice(ranges),
            }
            for protocol in protocols
            if _passes(rules, protocol)
        ]

    def helpers(self):
        parameters = _parameters(l3_conntrack_helper)
        helpers = [
            {"helper": name, "protocol": self._random.choice(["tcp", "udp", "sctp"]), "port": port}
            for port, name in enumerate(self._some(_HELPERS, 4), 65530)
        ]
        return [
            item for item in helpers if all(_passes(parameters[k]["validate"], v) for k, v in item.items())
        ]

    def qos_rules(self):
        """A policy has one rule of a type for each direction."""
        chosen = {
            (kind, fields.get("direction")): (kind, fields) for kind, fields in self._some(_QOS_RULES, 4)
        }
        return list(chosen.values())
