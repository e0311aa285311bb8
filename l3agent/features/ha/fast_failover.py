"""A failover in about a second with default VRRP timers, also from a stock agent's member.

A standby's agent asks the active member for ARP replies. If it falls silent on both the HA network and the
uplink, while the gateway answers, the agent sends a resignation. An active keepalived objects to that at
once, and otherwise ours takes over after its skew time. So that wait is the confirmation.
"""

from collections.abc import Callable, Generator, Iterator
from typing import Protocol

from l3agent.features.ha import fitness
from l3agent.features.ha.adverts import LOWEST, RESIGNING, Advert, Answer
from l3agent.features.ha.fitness import FitnessCheck
from l3agent.features.ha.probes import Probe, Target, Uplink
from l3agent.model.values import IP, Mac
from l3agent.state.handover import Peer

# The turns after a resignation in which it is repeated. The last is judged before the skew time is over.
_REPEATS = (2, 5)
# How many turns a standby that is unfit waits, so that a fit one resigns first.
_HEAD_START = 3
# Turns with probes at first, and then one in so many. A host whose HA network is cut has many that ask.
_EAGER_TURNS, _PACE = 6, 5
# Turns in which keepalived may take over, on a host that is busy with many.
_PROMOTION_TURNS = 50
# In advert intervals: by then VRRP has acted.
_PATIENCE = 4


class Member(fitness.Member, Protocol):
    fitness: FitnessCheck


class FastFailover:
    """One member's part. `ask` is a generator, which goes on once in each turn of the watch."""

    def __init__(self, member: Member, interval: float, alarm: Callable[[], None]) -> None:
        """`alarm` has all members ask at once, as they may have lost or regained the same host."""
        self._member, self._interval, self._alarm = member, interval, alarm
        # The active member. Once this one has taken over, the former one, until that is heard again.
        self.peer: Peer | None = None
        self.peer_priority = 0
        # It has taken over from a peer that was known to be gone.
        self.has_replaced = False
        self._own_priority: int | None = None
        self._has_answered = self._has_advertised = False
        self._resigned: set[IP] = set()

    def heard(self, item: Advert | Answer) -> None:
        if isinstance(item, Answer):
            self._has_answered |= bool(self.peer and item.address == self.peer.address)
        elif item.sender.address == self._member.port.address:
            self._own_priority = item.priority if item.priority > LOWEST else self._own_priority
        elif item.priority == RESIGNING:
            self._resigned.add(item.sender.address)
        elif item.priority > LOWEST and not self._member.primary:
            if item.sender != self.peer:
                self._member.fitness.look_soon()
            self.peer, self.peer_priority = item.sender, item.priority
            self._has_answered = self._has_advertised = True
            self._resigned.clear()

    def _answers(self, peer: Peer) -> Generator[None, None, bool]:
        self._has_answered = False
        self._member.port.ask(peer)
        yield
        return self._has_answered

    def ask(self) -> Iterator[None]:
        """Ask the peer once, and do all that follows from its answer or its silence."""
        if peer := self.peer:
            was_primary, has_answered = self._member.primary, (yield from self._answers(peer))
            if has_answered and was_primary and self._member.primary:
                self._alarm()
                yield from self._end_split(peer)
            elif not (has_answered or was_primary or self._member.primary):
                self._alarm()
                yield from self._take_over(peer)

    def _end_split(self, former: Peer) -> Iterator[None]:
        """The former active member is back. Let the two meet now, and not at the next advert.

        A resignation would promote it if it has stepped down already.
        """
        self.peer, port = None, self._member.port
        if self._own_priority:
            port.advertise(self._own_priority, former.mac)
        yield
        # The loser's last frame may have drawn the switches.
        port.advertise_to_all(LOWEST)

    def _targets(self) -> tuple[Target, Target, dict[Target, Mac | None]] | None:
        """The gateway, the active member's address there, and all that are to be asked."""
        known = self._member.fitness
        gateway, router = Uplink.of(self._member.vrrp)
        if not (gateway and router):
            return None
        targets = {gateway: known.ways.get(gateway), router: known.ways.get(router)}
        if router not in known.ways:
            # Its silence there tells nothing, so a VM must show that this member is not cut off.
            targets |= {target: mac for target, mac in known.witnesses.items() if not target.is_outside}
        return gateway, router, targets

    def _take_over(self, peer: Peer) -> Iterator[None]:
        member, deadline = self._member, self._member.now() + _PATIENCE * self._interval
        if not (found := self._targets()):
            return
        gateway, router, targets = found
        with member.probe() as probe:
            turn, wait = 0, _HEAD_START * (member.fitness.verdict.state == "unfit")
            while member.now() < deadline and not member.primary:
                if not (turn < _EAGER_TURNS or turn % _PACE == 0):
                    turn += 1
                    yield
                    continue
                probe.ask(targets.items())
                if (yield from self._answers(peer)):
                    return
                answers = probe.answers()
                is_connected = gateway in answers and (router in member.fitness.ways or len(answers) > 1)
                if is_connected and router not in answers and turn >= wait and not self._resigned:
                    yield from self._challenge(peer, probe, router, targets[router])
                    return
                if turn == _EAGER_TURNS:
                    member.fitness.look_soon()
                turn += 1

    def _challenge(self, peer: Peer, probe: Probe, router: Target, way: Mac | None) -> Iterator[None]:
        """Resign in the active member's place, and take that back if it shows a sign of life."""
        member, port = self._member, self._member.port
        self._has_answered = self._has_advertised = False
        port.advertise_to_all(RESIGNING)
        for turn in range(_PROMOTION_TURNS):
            yield
            if member.primary:
                self.has_replaced = True
            if member.primary or self._has_advertised:
                return
            if turn <= _REPEATS[-1] + 1 and (self._has_answered or router in probe.answers()):
                return port.advertise_to_all(LOWEST)
            # Of two that have begun, the lower address gives way.
            if turn in _REPEATS and all(other.number < port.address.number for other in self._resigned):
                # Our keepalived does not hear this one. The other standbys' skew time begins again.
                port.advertise(RESIGNING)
                port.ask(peer)
                probe.ask([(router, way)])
