"""Probes the router's neighbours: the VMs, the next hops and the gateway, at the full size too.

Each test is a generator, which yields probes and gets their answers. All tests take their steps together.
"""

from collections.abc import Generator, Iterable
from typing import Any

from msgspec.structs import replace

from l3agent.admin.check.report import GUEST, End, Leg, Symptom
from l3agent.admin.check.subject import Link, Subject
from l3agent.admin.inventory import EXTERNAL_DEVICES
from l3agent.model.values import Mac
from l3agent.state.diagnostics import Finding, Interface, Level, Probe, SwitchQuery

_Steps = Generator[list[Probe | None], list[Any], None]
_REMEDIES = {
    "gateway": "look at the external bridge, its uplink and VLAN, and the upstream router",
    "upstream": "on the upstream router, look at the ARP entry and the route of that address",
    "vm": "see that the VM runs and has this address, and that its port is wired",
    "next hop": "start that machine, or remove the route from the router",
    "link": "look for another program's filter or qdisc on that device",
    "duplicate": "find that host, and take the address from it",
    "mtu": "raise the MTU of the bridges, uplinks and tunnels between, or lower the network's",
}
_BGP = "see that the BGP daemon on this host has its sessions, and what its leaf has learnt"
_BROADCAST = Mac("ff:ff:ff:ff:ff:ff")


class _Test:
    def __init__(self, subject: Subject, link: Link) -> None:
        self._subject, self.link = subject, link
        self._place = next(place for place in subject.places if place.wanted.name == link.namespace)
        self._port, veth = self._place.port(link.device), self._place.wanted.fip_link
        self._mtu = self._port.mtu if self._port else veth.mtu if veth else None
        self._name = (
            link.name.replace("gateway", "peer") if link.target == subject.question.peer else link.name
        )
        self._how = "ARP" if link.target.version == 4 else "NDP"
        self.findings: list[Finding] = []
        self.symptom: Symptom | None = None
        self.mac: Mac | None = None

    def _note_of_guest(self, level: Level, text: str, remedy: str, check: str = "vm") -> None:
        """A fault of the VM itself, which IP packets reach."""
        self._note(check, level, text, remedy)
        if host := self._subject.host_of(self.link.target):
            self.findings[-1] = replace(self.findings[-1], hosts=(host,))

    def _note(self, check: str, level: Level, text: str, remedy: str | None = None) -> None:
        remedy = None if level == "ok" else remedy or _REMEDIES[check]
        self.findings.append(Finding(check, level, text, remedy, self.link.namespace, self.link.device))

    def _lost(self) -> None:
        self.symptom = "lost"
        text = f"{self._name} does not answer {self._how} on {self.link.device}"
        # A routed host answers for the gateway only while BGP gives it a default route.
        announced = dict(self._subject.inventory.view.settings.host.announced_networks)
        is_on_fabric = self.link.check == "gateway" and self._port and self._port.network_id in announced
        self._note(self.link.check, self.link.level, text, _BGP if is_on_fabric else None)

    def steps(self) -> _Steps:
        link = self.link
        if not (probe := self._place.probe(link.device, link.target)):
            self._note(
                link.check,
                "unproven",
                f"{link.device} has no address to ask {self._name} from",
                "see `l3agent show`",
            )
        elif link.check == "peer":
            yield from self._through_the_router(probe)
        elif link.check == "gateway":
            yield from self._outer(probe)
        else:
            yield from self._inner(probe)

    def _through_the_router(self, probe: Probe) -> _Steps:
        (answer,) = yield [replace(probe, kind="ping")]
        if answer:
            self._note("peer", "ok", f"{probe.target} answers an encrypted ping from {probe.source}")
        else:
            text = f"{probe.target} answers no encrypted ping from {probe.source}"
            self._note("peer", "unproven", text, "name a host there that answers pings; see that ESP passes")

    def _size(self, small: Probe | None) -> _Steps:
        """Repeat a probe that was answered, at the network's MTU."""
        if small and self._mtu and self._mtu > small.size:
            (answer,) = yield [replace(small, size=self._mtu)]
            what = "ping" if small.kind == "ping" else f"{self._how} request"
            if answer:
                self._note("mtu", "ok", f"{self._name} answers a full-size {what}, of {self._mtu} bytes")
            else:
                self.symptom = "size"
                text = (
                    f"{self._name} answers a small {what}, and none of {self._mtu} bytes, the network's MTU"
                )
                self._note("mtu", self.link.level, text)

    def _inner(self, probe: Probe) -> _Steps:
        link = self.link
        entries = (
            e for e in self._place.wanted.layout.neighbours if (e.device, e.ip) == (link.device, link.target)
        )
        mac = next((entry.mac for entry in entries if not entry.alternatives), None) or (yield [probe])[0]
        if not mac:
            return self._lost()
        # The switch may have answered for it, so it is asked again at its own MAC.
        self.mac = Mac(mac)
        direct = replace(probe, mac=self.mac)
        needs_ip = link.check == "link" or (link.check == "vm" and self._subject.match is not None)
        near = replace(direct, kind="ping") if needs_ip else None
        afar = replace(near, source=link.speaks_as) if near and link.speaks_as else None
        syn = replace(afar or direct, kind="connect", port=link.port) if link.port else None
        answer, from_near, from_afar, state = yield [direct, near, afar, syn]
        if not (answer or from_near):
            return self._lost()
        self._note(link.check, "ok", f"{self._name} answers {self._how}, as {mac}")
        if state == "closed":
            text = f"{self._name} refuses TCP port {link.port}"
            self._note_of_guest(link.level, text, "start its service", "service")
        elif state or (not syn and (from_afar if afar else from_near)):
            what = f"accepts TCP port {link.port}" if syn else "answers a ping"
            self._note(link.check, "ok", f"{self._name} {what} from {(afar or direct).source}")
        elif afar and from_near and not from_afar:
            text = f"{self._name} answers a ping from its own subnet, and none from {afar.source}"
            self._note_of_guest("unproven", text, "look at its default route, and at its security groups")
        elif from_near or from_afar:
            self._note_of_guest(
                "unproven", f"{self._name} answers a ping, and no SYN to port {link.port}", GUEST
            )
        elif needs_ip:
            self.symptom, is_ours = "ping", link.check == "link"
            sent = f"ping, and no SYN to port {link.port}" if syn else "ping"
            text = f"{self._name} answers {self._how}, and no {sent}"
            self._note(link.check, "error" if is_ours else "unproven", text, None if is_ours else GUEST)
        yield from self._size(near if from_near else direct)

    def _outer(self, probe: Probe) -> _Steps:
        link, wanted = self.link, self._subject.place.wanted
        source, mac, rival = link.speaks_as or probe.source, None, None
        if source.version == 4:
            # A request from our address would mend a stale entry upstream, and hide the cause.
            quiet = replace(probe, kind="rival", source=link.target)
            is_routed = self._subject.place.is_behind(source)
            mac, rival = yield [quiet, None if is_routed else replace(probe, kind="rival", target=source)]
        if not (mac := mac or (yield [probe])[0]):
            return self._lost()
        self.mac = Mac(mac)
        self._note("gateway", "ok", f"{self._name} answers {self._how}, as {mac}")
        features = self._subject.inventory.view.agent.features
        is_announced = any(feature.route_to(wanted.name, source) for feature in features)
        echo = replace(probe, kind="ping", source=source, mac=self.mac)
        public = [ip.address for ip in wanted.nat.floating[:2]]
        public += (rule.address for rule in (wanted.nat.forwardings or ())[:1])
        ours = (probe.source, *(public if source.version == 4 else ()))
        other = next((replace(echo, source=ip) for ip in ours if ip != source), None)
        # On a routed host nobody has the gateway's address, and the leaf answers as the ping expires there.
        ping = replace(echo, hops=2) if is_announced else echo
        sent_to, to_other = yield [ping, other]
        arrives = self._port is not None and sent_to == self._port.mac
        # A gateway that does proxy ARP answers for anyone.
        if rival and rival != mac:
            self._note("duplicate", "unproven" if arrives else "error", f"{rival} answers for {source} too")
        remedy = _BGP if is_announced else None
        if arrives:
            self._note("upstream", "ok", f"{self._name} sends what is for {source} here")
            # The router would refuse to pass a full-size answer on to a VM, and so teach the gateway less.
            sized = (
                other if to_other else None if is_announced or self._subject.place.is_behind(source) else echo
            )
            # A peer has an MTU of its own.
            yield from self._size(None if link.target == self._subject.question.peer else sized)
        elif sent_to:
            self._note(
                "upstream", link.level, f"{self._name} sends what is for {source} to {sent_to}", remedy
            )
        elif other and to_other:
            text = f"{self._name} answers a ping from {other.source}, and none from {source}"
            if self._subject.place.is_behind(source):
                remedy = remedy or f"route that subnet to {probe.source} upstream"
            self._note("upstream", link.level, text, remedy)
        # On a fabric, the address of `fg-` is not announced, and carries nothing.
        elif link.speaks_as or not self._place.wanted.name.is_fip:
            self.symptom = "ping"
            text = f"{self._name} answers no ping, so it is not known that it sends what is for {source} here"
            self._note(
                "upstream", "unproven", text, remedy or f"{_REMEDIES['upstream']}; let it answer pings"
            )

    def look_further(self) -> None:
        """After a loss: look at the device, and then ask the switch, or for a VM both hosts' switches."""
        subject, link, own = self._subject, self.link, self._port
        ends, veth = [Interface(self._place.wanted.name, link.device)], self._place.wanted.fip_link
        ends += [Interface(veth.namespace, veth.peer)] if veth and not own else []
        for end in ends:
            for name in subject.dataplane.filters_on(end):
                text = f"probes are lost at {end.device}, which has another program's {name}"
                # A neighbour may ignore pings.
                level = link.level if self.symptom != "ping" or link.check == "link" else "unproven"
                self.findings.insert(
                    0, Finding("rules", level, text, "remove that", end.namespace, link.device)
                )
                return
        if not (self.symptom and own):
            return
        is_outer = link.device.startswith(EXTERNAL_DEVICES)
        port = None if is_outer else subject.port_of(link.target)
        if port and port.host and (mac := self.mac or port.mac_address):
            pair = End(own.id, own.mac, subject.here), End(port.id, mac, port.host)
            subject.legs.append(
                Leg(
                    link.device, *pair, link.target, self._name, link.check, link.level, own.mtu, self.symptom
                )
            )
            hosts = tuple(dict.fromkeys((subject.here, port.host)))
            self.findings = [
                each if each.level == "ok" else replace(each, hosts=hosts) for each in self.findings
            ]
        elif is_outer and self.symptom != "size":
            view = subject.dataplane.ask_switch(SwitchQuery(own.id, own.mac, self.mac or _BROADCAST))
            faults = (each for each in view.findings if each.level == "error")
            self.findings[:0] = (replace(each, level=link.level, device=link.device) for each in faults)


def _run_together(subject: Subject, tests: Iterable[_Test]) -> None:
    waiting: dict[_Steps, list[Any] | None] = {test.steps(): None for test in tests}
    while waiting:
        asked = {}
        for steps, answers in waiting.items():
            try:
                asked[steps] = steps.send(answers)  # type: ignore[arg-type]
            except StopIteration:
                continue
        probes = list(dict.fromkeys(probe for own in asked.values() for probe in own if probe))
        heard = dict(zip(probes, subject.dataplane.probe(probes) if probes else (), strict=True))
        waiting = {steps: [probe and heard[probe] for probe in own] for steps, own in asked.items()}


def probe_all(subject: Subject) -> list[tuple[Link, list[Finding]]]:
    # A test for a public address covers its gateway.
    covered = {link[:4] for link in subject.links if link.speaks_as and subject.match}
    links = (link for link in dict.fromkeys(subject.links) if link.speaks_as or link[:4] not in covered)
    tests = [_Test(subject, link) for link in links]
    _run_together(subject, tests)

    def group(test: _Test) -> tuple[str, str | None] | None:
        is_witness = test.link.check == "vm" and not subject.match
        return (test.link.device, subject.host_of(test.link.target)) if is_witness else None

    # One VM that answers shows the way to its host, and the others may be off.
    proven = {group(test) for test in tests if not test.symptom} - {None}
    looked_at = set()
    for test in tests:
        key = group(test) or test.link[:3]
        if key in proven:
            test.findings = [f if f.level == "ok" else replace(f, level="warning") for f in test.findings]
        elif test.symptom and key not in looked_at:
            looked_at.add(key)
            test.look_further()
    return [(test.link, test.findings) for test in tests]
