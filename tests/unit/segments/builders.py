"""Small values for tests, and a REST server's stand-in that can be made to misbehave."""

import json
import types

from l3agent.segments.model import FixedIp, Nic, Pool, RoutedNetwork, SegmentSubnet

OWNER = "compute:nova"


def subnet(segment, cidr, **fields):
    """Its id is its CIDR. An IPv4 /24 has a pool of 100 addresses."""
    version = 6 if ":" in cidr else 4
    base = cidr.partition("/")[0].removesuffix("0")
    fields.setdefault("allocation_pools", (Pool(f"{base}1", f"{base}100"),))
    return SegmentSubnet(cidr, "net", cidr, version, segment, **fields)


def networks(*subnets, **fields):
    return {"net": RoutedNetwork("net", subnets, **fields)}


def nic(*held, owner=OWNER, **fields):
    """`held` are the subnets in which it has addresses."""
    return Nic(
        "net",
        owner,
        fixed_ips=tuple(FixedIp(each.id, each.allocation_pools[0].start) for each in held),
        **fields,
    )


class Adapter:
    """Answers with `answer(path, query)`: a body, or a status and a body."""

    session = types.SimpleNamespace(timeout=None)

    def __init__(self, answer):
        self.answer = answer
        self.paths = []

    def request(self, path, method, params=None, **options):
        self.paths.append(path)
        answer = self.answer(path, params or {})
        status, body = answer if isinstance(answer, tuple) else (200, answer)
        text = body if isinstance(body, str) else json.dumps(body)
        return types.SimpleNamespace(status_code=status, text=text, json=lambda: json.loads(text))
