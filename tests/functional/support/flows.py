"""Probes that outlast a change, and probes by the hundred."""

import contextlib
import resource
import selectors
import socket
import struct

from lab import probes

_IP_PKTINFO = 8


def _server(guest, address, port, kind):
    """For UDP, `recvmsg` gives what `sendmsg` needs to answer from the address that was asked."""
    server = guest.socket(probes.family(address), kind)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if ":" in address:
        server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
    else:
        server.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
    server.bind(("", port))
    if kind == socket.SOCK_STREAM:
        server.listen(256)
    return server


class Flow:
    """One UDP connection. Either end can be made to send next."""

    def __init__(self, test, source, target, address, port=0, target_port=0):
        self._server = _server(target, address, target_port or port, socket.SOCK_DGRAM)
        self._client = source.socket(probes.family(address), socket.SOCK_DGRAM)
        test.addCleanup(self._server.close)
        test.addCleanup(self._client.close)
        self._to = (address, port or self._server.getsockname()[1])
        self._way_back = self._peer = None

    def _receive(self, receiver, timeout):
        receiver.settimeout(timeout)
        with contextlib.suppress(TimeoutError):
            _, way_back, _, peer = receiver.recvmsg(1, 64)
            return way_back, peer
        return None, None

    def ask(self, timeout=20):
        """The source address with which a datagram from the client arrives, or None."""
        self.send()
        return self.receive(timeout)

    def send(self):
        self._client.sendto(b"?", self._to)

    def receive(self, timeout=20):
        way_back, peer = self._receive(self._server, timeout)
        if peer:
            self._way_back, self._peer = way_back, peer
        return peer and peer[0]

    def answer(self, timeout=20):
        """Whether a datagram from the server arrives, from where the client sent to."""
        self._server.sendmsg([b"!"], self._way_back, 0, self._peer)
        _, peer = self._receive(self._client, timeout)
        return peer is not None and peer[:2] == self._to

    def open(self):
        assert self.ask() and self.answer(), f"no flow to {self._to}"
        return self


class _Matrix:
    def __init__(self, stack):
        self._stack = stack
        self._selector = stack.enter_context(selectors.DefaultSelector())
        self._probes = []
        self.results = {}

    def _watch(self, sock, handler, *arguments, event=selectors.EVENT_READ):
        self._stack.enter_context(sock).setblocking(False)
        self._selector.register(sock, event, (handler, arguments))

    def serve(self, name, guest, port):
        for address in guest.port.fixed_ips:
            for kind, handler in ((socket.SOCK_DGRAM, self._echo), (socket.SOCK_STREAM, self._accept)):
                self._watch(_server(guest, address, port, kind), handler, f"{name}:{port}")

    def _arrived(self, data, place, peer):
        self.results[self._probes[struct.unpack("!H", data)[0]]][0] = f"{place} from {peer[0]}"

    def _echo(self, server, place):
        data, way_back, _, peer = server.recvmsg(2, 64)
        self._arrived(data, place, peer)
        server.sendmsg([data], way_back, 0, peer)

    def _accept(self, server, place):
        connection, peer = server.accept()
        self._watch(connection, self._echo_stream, place, peer)

    def _echo_stream(self, connection, place, peer):
        self._selector.unregister(connection)
        data = connection.recv(2)
        self._arrived(data, place, peer)
        connection.send(data)

    def _connected(self, client, probe, data):
        self._selector.modify(client, selectors.EVENT_READ, (self._answered, (probe,)))
        client.send(data)

    def _answered(self, client, probe):
        self._selector.unregister(client)
        self.results[probe][1] = bool(client.recv(64))

    def send(self, probe, guest):
        _, address, protocol, port = probe
        data = struct.pack("!H", len(self._probes))
        self._probes.append(probe)
        self.results[probe] = [None, False]
        if protocol == "tcp":
            client = guest.socket(probes.family(address), socket.SOCK_STREAM)
            # A reset on closing, so that nothing is sent again later.
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._watch(client, self._connected, probe, data, event=selectors.EVENT_WRITE)
            client.connect_ex((address, port))
            return
        if protocol == "udp":
            client = guest.socket(probes.family(address), socket.SOCK_DGRAM)
        else:
            client, data = probes.echo_socket(guest, address), probes.echo_request(address, data)
        self._watch(client, self._answered, probe)
        # The guest may have no address of that family.
        with contextlib.suppress(OSError):
            client.connect((address, port))
            client.send(data)

    def run(self, quiet):
        while events := self._selector.select(quiet):
            for key, _ in events:
                handler, arguments = key.data
                with contextlib.suppress(OSError):
                    handler(key.fileobj, *arguments)


def matrix(guests, ports, destinations, quiet=0.2):
    """Probe each (address, protocol, port) from each guest, while all guests serve `ports`.

    By (guest's name, address, protocol, port): where it arrived and from what, and whether it was answered.
    """
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        sweep = _Matrix(stack)
        for name, guest in guests.items():
            for port in ports:
                sweep.serve(name, guest, port)
        for name, guest in guests.items():
            for destination in destinations:
                sweep.send((name, *destination), guest)
        sweep.run(quiet)
    return {probe: tuple(result) for probe, result in sweep.results.items()}
