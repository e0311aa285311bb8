"""Single probes with real packets. They use sockets opened in the namespaces, and start no program."""

import contextlib
import socket
import struct
import time

from lab.namespaces import Netns

SO_RCVBUFFORCE = 33
_IP_PKTINFO = 8
_ARRIVAL_OPTION = {
    socket.AF_INET: (socket.IPPROTO_IP, _IP_PKTINFO),
    socket.AF_INET6: (socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO),
}


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def echo_socket(source: Netns, address: str) -> socket.socket:
    """An ICMP echo socket: the kernel fills in the checksum and returns only this socket's replies."""
    source.sysctl({"net/ipv4/ping_group_range": "0 0"})
    protocol = socket.IPPROTO_ICMPV6 if ":" in address else socket.IPPROTO_ICMP
    return source.socket(family(address), socket.SOCK_DGRAM, protocol)


def echo_request(address: str, payload: bytes) -> bytes:
    return struct.pack("!B7x", 128 if ":" in address else 8) + payload


def ping(source: Netns, address: str, timeout: float = 1) -> bool:
    """Whether one echo request is answered, from the address that it was sent to."""
    with echo_socket(source, address) as probe:
        probe.settimeout(timeout)
        try:
            probe.sendto(echo_request(address, b"probe"), (address, 0))
            return bool(probe.recvfrom(128)[1][0] == address)
        except OSError:
            return False


def listener(netns: Netns, address: str, port: int = 0, kind: int = socket.SOCK_STREAM) -> socket.socket:
    """A server socket on all addresses of the family of `address`."""
    server = netns.socket(family(address), kind)
    # With it, two UDP probes that ask for any port may be given the same, and get each other's datagrams.
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))
    server.bind(("", port))
    if kind == socket.SOCK_STREAM:
        server.listen()
    return server


def tcp_source(
    source: Netns, target: Netns, address: str, port: int = 0, target_port: int = 0, timeout: float = 2
) -> str | None:
    """Connect to `address` and return the source address that `target` sees; None if it fails.

    `target_port` is where the target listens, if that differs from `port`. By default any port is used.
    """
    with (
        listener(target, address, target_port or port) as server,
        source.socket(family(address), socket.SOCK_STREAM) as client,
    ):
        server.settimeout(timeout)
        client.settimeout(timeout)
        try:
            client.connect((address, port or server.getsockname()[1]))
            connection, peer = server.accept()
            with connection:
                connection.sendall(b"!")
                return str(peer[0]) if client.recv(1) else None
        except OSError:
            return None


def udp_source(
    source: Netns, target: Netns, address: str, port: int = 0, target_port: int = 0, timeout: float = 2
) -> str | None:
    """As `tcp_source`, for one datagram and its answer."""
    seen, answered = udp_exchange(source, target, address, port, target_port, timeout)
    return seen if answered else None


def udp_exchange(
    source: Netns, target: Netns, address: str, port: int = 0, target_port: int = 0, timeout: float = 2
) -> tuple[str | None, bool]:
    """The source address with which a datagram arrives, and whether the answer gets back."""
    seen = None
    with (
        listener(target, address, target_port or port, socket.SOCK_DGRAM) as server,
        source.socket(family(address), socket.SOCK_DGRAM) as client,
    ):
        # The answer must come from the address that was asked, and a target may have several.
        server.setsockopt(*_ARRIVAL_OPTION[family(address)], 1)
        server.settimeout(timeout)
        client.settimeout(timeout)
        try:
            client.connect((address, port or server.getsockname()[1]))
            client.send(b"?")
            _, arrival, _, peer = server.recvmsg(1, 128)
            seen = str(peer[0])
            server.sendmsg([b"!"], arrival, 0, peer)
            return seen, bool(client.recv(1))
        except OSError:
            return seen, False


def tftp_answered(source: Netns, target: Netns, address: str, timeout: float = 2) -> bool:
    """Whether a TFTP request gets its answer, which comes from another port and so needs a helper in NAT."""
    with (
        listener(target, address, 69, socket.SOCK_DGRAM) as server,
        target.socket(family(address), socket.SOCK_DGRAM) as transfer,
        source.socket(family(address), socket.SOCK_DGRAM) as client,
    ):
        transfer.bind((address, 0))
        server.settimeout(timeout)
        client.settimeout(timeout)
        try:
            client.sendto(b"\0\1file\0octet\0", (address, 69))
            transfer.sendto(b"\0\3\0\1", server.recvfrom(128)[1])
            return bool(client.recv(128))
        except OSError:
            return False


def holds_to_rate(source: Netns, target: Netns, address: str, kbps: int | None, quiet: float) -> bool:
    """Whether a burst gets through as far as a limit of `kbps` allows, or whole if that is None.

    A limit's bucket holds one second of traffic, and must be full. So at least that much arrives, and at
    most what has been added meanwhile too, however slow the machine is. It returns after `quiet` seconds
    with no packet.
    """
    payload, packets_per_kilobit = bytes(1222), 1 / 10
    sent = round(3 * kbps * packets_per_kilobit) if kbps else 300
    if not udp_exchange(source, target, address, timeout=20 * quiet)[0]:
        return False
    with (
        listener(target, address, 0, socket.SOCK_DGRAM) as server,
        source.socket(family(address), socket.SOCK_DGRAM) as client,
    ):
        server.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 24)
        began = time.monotonic()
        for _ in range(sent):
            client.sendto(payload, (address, server.getsockname()[1]))
            # A switch in userspace has a short queue.
            time.sleep(0.0005)
        arrived, ended = 0, time.monotonic()
        server.settimeout(quiet)
        with contextlib.suppress(TimeoutError):
            while server.recv(2048):
                arrived, ended = arrived + 1, time.monotonic()
    if kbps is None:
        return arrived == sent
    bucket = kbps * packets_per_kilobit
    return bucket - 2 <= arrived <= bucket * (1 + ended - began) + 1
