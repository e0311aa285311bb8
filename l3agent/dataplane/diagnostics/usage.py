"""Who uses a router's connections and bandwidth. Nothing has to be turned on beforehand."""

import collections
import contextlib
import selectors
import socket
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from l3agent.dataplane.linux import netns
from l3agent.dataplane.linux import packet_filter as bpf
from l3agent.dataplane.linux.netns import high_socket
from l3agent.dataplane.nftables import conntrack
from l3agent.dataplane.nftables.session import NetfilterSocket
from l3agent.errors import failure_means_no
from l3agent.model.components import NamespaceId
from l3agent.model.values import IP, Cidr
from l3agent.state.usage import Connections, Count, Crowd, LiveConnection, Load, Rate

_ALL_PROTOCOLS, _IPV4, _IPV6 = 3, 0x0800, 0x86DD
_INNER = ("qr-", "sg-")
_SAMPLES_PER_SECOND, _HEAD = 2000, 40
_NAMED_ADDRESSES = 1000


@contextlib.contextmanager
def _netfilter_in(name: NamespaceId) -> Iterator[NetfilterSocket]:
    with netns.entered(name) as inside, contextlib.closing(NetfilterSocket(inside)) as netlink:
        yield netlink


def connections(name: NamespaceId, in_detail: bool) -> Connections:
    opened: collections.Counter[str] = collections.Counter()
    answered: collections.Counter[str] = collections.Counter()
    crowds: collections.Counter[tuple[str, str, int, int]] = collections.Counter()
    with _netfilter_in(name) as netlink:
        count, limit = conntrack.count_and_limit()
        for connection in conntrack.everything(netlink) if in_detail and count else ():
            reply = connection.reply
            if connection.status & conntrack.SOURCE_NAT:
                port = 0 if reply.protocol == socket.IPPROTO_ICMP else reply.source_port
                crowds[reply.destination, reply.source, port, reply.protocol] += 1
            if not connection.is_closed:
                opened[connection.original.source] += 1
                answered[reply.source] += 1
    crowd = next((Crowd(key[0], f"{key[1]}:{key[2]}", size) for key, size in crowds.most_common(1)), None)
    by_opener, by_answerer = (dict(each.most_common(_NAMED_ADDRESSES)) for each in (opened, answered))
    return Connections(count, limit, by_opener, by_answerer, crowd)


def live_connections(name: NamespaceId) -> list[LiveConnection]:
    if not netns.exists(name):
        return []
    with _netfilter_in(name) as netlink:
        return [
            LiveConnection(
                each.original.protocol,
                each.original.source,
                each.original.source_port,
                each.reply.source,
                each.reply.source_port,
                is_translated=bool(each.status & (conntrack.SOURCE_NAT | conntrack.DESTINATION_NAT)),
                is_answered=bool(each.status & conntrack.ANSWERED),
                is_expected=bool(each.status & conntrack.EXPECTED),
            )
            for each in (conntrack.everything(netlink, socket.AF_UNSPEC) if conntrack.count(netlink) else ())
            if not each.is_closed
        ]


def counters(names: Iterable[NamespaceId]) -> dict[NamespaceId, dict[str, Count]]:
    found = {}
    for name in names:
        with failure_means_no(), _netfilter_in(name) as netlink:
            found[name] = netlink.counters()
    return found


def rule_hits(name: NamespaceId) -> dict[str, Count]:
    with failure_means_no(), _netfilter_in(name) as netlink:
        return netlink.rule_hits()
    return {}


def _totals(names: Iterable[NamespaceId]) -> dict[NamespaceId, tuple[float, int, Count]]:
    """The time, the connections, and what the ports on tenant networks have carried."""
    found = {}
    for name in names:
        with failure_means_no(), netns.entered(name), open("/proc/thread-self/net/dev") as file:
            rows = [line.replace(":", " ").split() for line in file if line.lstrip().startswith(_INNER)]
            carried = Count(
                *(sum(int(row[column]) + int(row[column + 8]) for row in rows) for column in (1, 2))
            )
            found[name] = time.monotonic(), conntrack.count_and_limit()[0], carried
    return found


def _sample(rates: Mapping[NamespaceId, Rate], seconds: float) -> dict[NamespaceId, dict[IP, Rate]]:
    """Measure traffic by tenant address. The kernel picks packets at random, so a flood costs no more."""
    sizes = {name: collections.Counter[bytes]() for name in rates}
    counts = {name: collections.Counter[bytes]() for name in rates}
    one_in = {name: rate.packets_per_second // _SAMPLES_PER_SECOND + 1 for name, rate in rates.items()}
    with contextlib.ExitStack() as opened, selectors.EpollSelector() as selector:
        for name in rates:
            with failure_means_no(), netns.entered(name):
                tap = opened.enter_context(
                    high_socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ALL_PROTOCOLS))
                )
                chance = (bpf.IF_ABOVE, 1, 0, 0xFFFFFFFF // one_in[name])
                bpf.attach(tap, [(bpf.LOAD_WORD, 0, 0, bpf.RANDOM), chance, bpf.keep_first(_HEAD), bpf.DROP])
                selector.register(tap, selectors.EVENT_READ, (name, tap))
        # Whatever came before the filter was not thinned out.
        for key in selector.get_map().values():
            with contextlib.suppress(BlockingIOError):
                while len(key.data[1].recv(_HEAD + 1, socket.MSG_DONTWAIT)) > _HEAD:
                    pass
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            for name, tap in (key.data for key, _ in selector.select(left)):
                head, (device, protocol, kind, *_) = tap.recvfrom(_HEAD)
                if device.startswith(_INNER) and (found := _tenant_side(head, protocol, kind)):
                    sizes[name][found[0]] += found[1] * one_in[name]
                    counts[name][found[0]] += one_in[name]
    return {
        name: {
            IP.from_bytes(a): Rate(round(8 * size / seconds), round(counts[name][a] / seconds))
            for a, size in own.items()
        }
        for name, own in sizes.items()
    }


def _tenant_side(head: bytes, protocol: int, kind: int) -> tuple[bytes, int] | None:
    """A packet's address on the tenant's side, and its length."""
    is_outgoing = kind == socket.PACKET_OUTGOING
    if protocol == _IPV4 and len(head) >= 20:
        return head[16:20] if is_outgoing else head[12:16], int.from_bytes(head[2:4])
    if protocol == _IPV6 and len(head) >= _HEAD:
        return head[24:40] if is_outgoing else head[8:24], int.from_bytes(head[4:6]) + _HEAD
    return None


def _is_inner(address: IP, subnets: Sequence[Cidr]) -> bool:
    return any(subnet.holds(address) and subnet.ip != address for subnet in subnets)


def _by_address(name: NamespaceId, subnets: Sequence[Cidr]) -> dict[IP, int]:
    with failure_means_no():
        found = connections(name, in_detail=True)
        both = collections.Counter(found.opened_by) + collections.Counter(found.answered_by)
        return {IP(address): count for address, count in both.items() if _is_inner(IP(address), subnets)}
    return {}


def measure(inner: Mapping[NamespaceId, Sequence[Cidr]], busiest: int, seconds: float) -> list[Load]:
    before = _totals(inner)
    time.sleep(seconds)
    after, rates = _totals(before), {}
    for name, (now, _, carried) in after.items():
        then, _, earlier = before[name]
        bits, packets = 8 * (carried.bytes - earlier.bytes), carried.packets - earlier.packets
        rates[name] = Rate(*(round(max(amount, 0) / (now - then)) for amount in (bits, packets)))

    def first(measures: Mapping[NamespaceId, int]) -> list[NamespaceId]:
        return [name for name, amount in collections.Counter(measures).most_common(busiest) if amount]

    by_bits, by_packets = (
        {name: getattr(rate, field) for name, rate in rates.items()} for field in Rate.__struct_fields__
    )
    traffic = _sample({name: rates[name] for name in (*first(by_bits), *first(by_packets))}, seconds)
    crowded: Container[str] = first({name: count for name, (_, count, _) in after.items()})
    return [
        Load(
            name,
            count,
            rates[name],
            _by_address(name, inner[name]) if name in crowded else {},
            {
                address: rate
                for address, rate in traffic.get(name, {}).items()
                if _is_inner(address, inner[name])
            },
        )
        for name, (_, count, _) in after.items()
    ]
