"""A logged packet's headers as text, under the names that the stock agent's lines have for the fields."""

import socket
import struct

_ICMP = {socket.IPPROTO_ICMP: "icmp(code={1},type={0})", socket.IPPROTO_ICMPV6: "icmpv6(code={1},type_={0})"}
_WITH_PORTS = {socket.IPPROTO_TCP: "tcp", socket.IPPROTO_UDP: "udp", socket.IPPROTO_SCTP: "sctp", 33: "dccp"}
_IPV4, _IPV6 = struct.Struct("!BxH2xHBB2x4s4s"), struct.Struct("!4xHBB16s16s")
_FRAGMENT_OFFSET = 0x1FFF


def _transport(protocol: int, rest: bytes) -> str:
    if protocol in _ICMP and len(rest) >= 2:
        return _ICMP[protocol].format(*rest)
    if protocol in _WITH_PORTS and len(rest) >= 4:
        source, destination = struct.unpack_from("!HH", rest)
        bits = f"bits={rest[13] & 0x3F}," if protocol == socket.IPPROTO_TCP and len(rest) > 13 else ""
        return f"{_WITH_PORTS[protocol]}({bits}dst_port={destination},src_port={source})"
    return ""


def describe(head: bytes) -> str:
    if len(head) >= _IPV4.size and head[0] >> 4 == 4:
        first, length, fragment, ttl, protocol, *ends = _IPV4.unpack_from(head)
        source, destination = map(socket.inet_ntoa, ends)
        rest = b"" if fragment & _FRAGMENT_OFFSET else head[(first & 0xF) * 4 :]
        fields = f"dst='{destination}',proto={protocol},src='{source}',total_length={length},ttl={ttl}"
        return f"ipv4({fields}){_transport(protocol, rest)}"
    if len(head) >= _IPV6.size and head[0] >> 4 == 6:
        length, protocol, hops, *ends = _IPV6.unpack_from(head)
        source, destination = (socket.inet_ntop(socket.AF_INET6, end) for end in ends)
        fields = f"dst='{destination}',hop_limit={hops},nxt={protocol},payload_length={length},src='{source}'"
        return f"ipv6({fields}){_transport(protocol, head[_IPV6.size :])}"
    return "unknown()"
