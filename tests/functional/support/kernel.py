"""Views of a namespace that owe nothing to the code under test."""

import contextlib
import json
import re
import socket
import struct

_NETLINK_NETFILTER, _NFTABLES_GROUP = 12, 1 << 6
# Links, neighbours, addresses, routes and rules of both families, and their sysctls.
_ROUTE_GROUPS = sum(1 << group - 1 for group in (1, 3, 5, 7, 8, 9, 11, 19, 24, 25))
_NEW_LINK, _NEIGHBOUR_EVENTS, _PERMANENT = 16, (28, 29, 30), 0x80


class Events:
    """Every change to these namespaces from now on, but for what the kernel does by itself."""

    def __init__(self, *namespaces):
        self.seen = []
        self._sockets = []
        for netns in namespaces:
            # Reading a device's state delivers the kernel's own delayed news of it.
            netns.ip(*(f"link show {link['ifname']}" for link in netns.show("link")))
            for protocol, groups in (
                (socket.NETLINK_ROUTE, _ROUTE_GROUPS),
                (_NETLINK_NETFILTER, _NFTABLES_GROUP),
            ):
                listener = netns.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
                listener.bind((0, groups))
                self._sockets.append((netns.path.name, listener))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for name, listener in self._sockets:
            with listener, contextlib.suppress(BlockingIOError):
                while data := listener.recv(65536):
                    (kind,) = struct.unpack_from("=H", data, 4)
                    learnt = (
                        kind in _NEIGHBOUR_EVENTS and not struct.unpack_from("=H", data, 24)[0] & _PERMANENT
                    )
                    if not learnt:
                        self.seen.append((name, kind, data[16:80]))


def _route(route):
    hops = sorted((hop.get("gateway"), hop.get("dev")) for hop in route.get("nexthops", [route]))
    return route.get("table", "main"), route["dst"], route.get("protocol"), *hops


def _rule(rule):
    source = f"{rule['src']}/{rule['srclen']}" if "srclen" in rule else rule["src"]
    floating = rule["table"] == "16" and rule["priority"] < 80000
    return source, rule.get("iif"), rule["table"], "any" if floating else rule["priority"]


def layout(addresses, routes, rules, neighbours):
    """Comparable sets, from the JSON of `ip address`, `route`, `rule` and `neighbour`."""
    links = [link for link in addresses if link["ifname"] != "lo"]
    macs = {link["ifname"]: link["address"] for link in links if link["ifname"][2] == "-"}
    return {
        "links": {
            (link["ifname"], macs.get(link["ifname"]), link["mtu"], "UP" in link["flags"]) for link in links
        },
        "addresses": {
            (link["ifname"], address["local"], address["prefixlen"], address.get("broadcast"))
            for link in links
            for address in link["addr_info"]
            if link["ifname"] in macs or address["family"] == "inet"
        },
        "routes": {_route(route) for route in routes if route.get("table") != "local"},
        "rules": {_rule(rule) for rule in rules},
        "neighbours": {(n["dev"], n["dst"], n["dev"] in macs and n.get("lladdr")) for n in neighbours},
    }


def read_layout(netns, versions=(4, 6)):
    listings = "address\nroute show table all\nrule\nneighbour show nud permanent\nneighbour show proxy\n"
    only = [] if 6 in versions else ["-4"]
    output = netns.run("ip", "-json", *only, "-batch", "-", stdin=listings)
    addresses, routes, rules, permanent, proxies = map(json.loads, output.splitlines())
    if only:
        addresses = [link | {"addr_info": ipv4_only(link["addr_info"])} for link in netns.show("address")]
    else:
        rules += netns.show("-6 rule")
    return layout(addresses, routes, rules, permanent + proxies)


def ipv4_only(address_info):
    return [address for address in address_info if address["family"] == "inet"]


def without_free_numbers(state):
    """The veth pair into `fip-` has any /31, a table that follows from it, and random MACs."""

    def plain(item):
        text = re.sub(
            r"169\.254\.(6[4-9]|[7-9]\d|1[01]\d|12[0-7])\.(\d+)",
            lambda m: f"pair.{int(m[2]) % 2}",
            repr(item),
        )
        text = re.sub(r"'fe80:[0-9a-f:]+', '(rfp|fpr)-", r"'peer', '\1-", text)
        return re.sub(r"\b28520\d{5}\b", "pair-table", text)

    return {kind: sorted(map(plain, items)) for kind, items in state.items()}


def _rules_and_elements(netns):
    found = []
    for item in json.loads(netns.run("nft", "--json", "list", "ruleset"))["nftables"][1:]:
        ((kind, body),) = item.items()
        body.pop("handle", None)
        body["elem"] = sorted(body.get("elem", []), key=str)
        found.append((kind, body.get("chain", ""), "" if kind == "rule" else body["name"], json.dumps(body)))
    return sorted(found, key=lambda item: item[:3])


def host_state(host):
    """All that a host's routers consist of, in a form that is equal however they came to be."""
    state = {}
    for name in host.namespaces():
        netns = host.namespace(name)
        state[name] = without_free_numbers(read_layout(netns)) | {"nftables": _rules_and_elements(netns)}
    state["taps"] = sorted(
        link["ifname"]
        for link in host.netns.show("link")
        if link["ifname"].startswith("tap") and link.get("ifalias") != "guest"
    )
    return state


def differences(expected, actual, path=()):
    """Where two states differ, briefly. Empty if they are equal."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        keys = sorted(expected.keys() | actual.keys())
        return [d for key in keys for d in differences(expected.get(key), actual.get(key), (*path, key))]
    if expected == actual:
        return []
    if isinstance(expected, list) and isinstance(actual, list):
        missing, extra = [i for i in expected if i not in actual], [i for i in actual if i not in expected]
        return [f"{path}: missing {missing}, extra {extra}"]
    return [f"{path}: {'extra' if expected is None else 'missing'}"]
