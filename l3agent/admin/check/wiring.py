"""Checks that the router is programmed, bound here and plugged, has room, and has its daemons."""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace
from neutron_lib import constants

from l3agent.admin import inventory
from l3agent.admin.check.subject import Subject
from l3agent.admin.status import ComponentStatus
from l3agent.errors import L3AgentError
from l3agent.features.connection_limits import ConnectionLimitSettings
from l3agent.features.ha.feature import VrrpMember, WithLivePeer
from l3agent.model.router import CloudPort
from l3agent.model.values import IP
from l3agent.rpc.plugin_api import AgentApi
from l3agent.state.diagnostics import Finding, Interface, Level
from l3agent.state.namespace import Difference
from l3agent.state.usage import Connections

# neutron-lib has these only among its API definitions, which would cost the agent megabytes.
_BINDING_FAILED = "binding_failed"
_NOT_BOUND = ("unbound", _BINDING_FAILED)
_L2_AGENT = "see that the Open vSwitch agent on this host runs, and read its log"
_PEER_TIMEOUT = 2.0
_SNAT_PORTS = 65536 - 1024
# The kernel tries ports at random, and gives up before all are taken.
_NEARLY_FULL, _FULL = 0.8, 0.95
_LIMITS = "set [l3agent] max_connections_per_address"


def state(rows: list[ComponentStatus]) -> Iterator[Finding]:
    for row in rows:
        if row.state in ("failed", "pending", "removing"):
            text = f"it is {row.state}" + (f": {row.error}" if row.error else "")
            yield Finding("state", "error", text, "read the agent's log", row.namespace)
        elif row.state != "programmed":
            text = f"it is {row.state}, so it may lack a change" + (f": {row.error}" if row.error else "")
            yield Finding("state", "warning", text, "see that the server answers", row.namespace)
        for item in row.left_out:
            yield Finding(
                "state", "warning", "{kind} {id} is left out: {reason}".format(**item), None, row.namespace
            )


def _binding_fault(port: CloudPort, host: str | None) -> tuple[str, str] | None:
    """What is wrong with a port's binding, and the remedy. `host` is where it must be bound."""
    if not port.admin_state_up:
        return "is disabled", f"openstack port set --enable {port.id}"
    if port.vif_type == _BINDING_FAILED or (host and port.vif_type in _NOT_BOUND):
        return (
            f"is not bound ({port.vif_type})",
            "see that the L2 agent on its host is alive, and has its network",
        )
    if host and port.host != host:
        return (
            f"is bound to {port.host}",
            "that passes soon after a failover; if it stays, run `l3agent bindings --audit`",
        )
    return None


def bindings(subject: Subject) -> Iterator[Finding]:
    own = {
        port.id: (port.device, place.wanted.name)
        for place in subject.places
        for port in place.wanted.ports
        if place.is_serving or port.device.startswith("ha-")
    }
    vms = filter(None, (subject.port_of(guest.address) for guest in subject.guests if subject.match))
    if not own:
        return
    try:
        ports = subject.inventory.ports(id=[*own, *(vm.id for vm in vms)])
    except L3AgentError as error:
        yield Finding("binding", "warning", f"the bindings are unknown: {error.cause}")
        return
    is_fine = True
    for port in ports:
        device, namespace = own.get(port.id, ("the VM's port", None))
        # A distributed interface has a binding for each host, which the server does not show.
        is_local = port.id in own and port.device_owner != constants.DEVICE_OWNER_DVR_INTERFACE
        if fault := _binding_fault(port, subject.here if is_local else None):
            is_fine = False
            found = Finding("binding", "error", f"{device} ({port.id}) {fault[0]}", fault[1], namespace)
            yield (
                replace(found, device=device)
                if port.id in own
                else replace(found, hosts=(port.host or subject.here,))
            )
    if is_fine:
        yield Finding("binding", "ok", "the server has its ports bound here")


def vlans(subject: Subject) -> Iterator[Finding]:
    found = [
        s for s in subject.dataplane.symptoms(inventory.watchpoints(subject.places)) if s.check == "vlan"
    ]
    yield from (replace(symptom, remedy=_L2_AGENT) for symptom in found)
    if not found:
        yield Finding("vlan", "ok", "no port waits for the L2 agent")


def _drift(change: Difference, namespace: str) -> Finding:
    check = "daemons" if change.kind == "daemon" else "drift"
    # What is surplus, or only waits for a reload, shows in the path if it does harm.
    is_missing = change.action == "add" or (change.action == "change" and change.kind != "daemon")
    remedy = (
        "the agent repairs that by itself; if it stays, the log says why, or names the program that undoes it"
    )
    return Finding(
        check, "error" if is_missing else "warning", f"the agent has yet to {change}", remedy, namespace
    )


def daemons_and_drift(subject: Subject) -> Iterator[Finding]:
    wanted = [place.wanted for place in subject.places]
    found = [
        Finding(
            "daemons",
            "error",
            f"{daemon} is stopped",
            "send it SIGCONT, or kill it: the agent starts another",
            each.name,
        )
        for each in wanted
        for daemon in subject.dataplane.stopped_daemons(each)
    ]
    for outcome in subject.dataplane.reconcile([*wanted], True):
        found += (_drift(change, outcome.namespace) for change in outcome.changes)
        found += (
            Finding("drift", "error", error, "read the agent's log", outcome.namespace)
            for error in outcome.errors
        )
    yield from found or [Finding("drift", "ok", "the kernel and the daemons are as wanted")]


def _peer_state(subject: Subject, host: str) -> str | None:
    """A member's HA state, as its agent tells it. A stock agent tells none."""
    try:
        members = subject.inventory.view.call(
            lambda api: AgentApi(api.transport, host).members(), _PEER_TIMEOUT
        )
    except L3AgentError:
        return None
    return next((member.ha_state for member in members if member.router_id == subject.question.router), None)


def ha_peers(source: inventory.Inventory, router_id: str, own_address: IP) -> list[tuple[str | None, IP]]:
    """The other members' hosts, and their addresses on the HA network."""
    ports = source.ports(device_id=[router_id], device_owner=[constants.DEVICE_OWNER_ROUTER_HA_INTF])
    return [
        (port.host, f.ip_address) for port in ports for f in port.fixed_ips if f.ip_address != own_address
    ]


def vrrp(subject: Subject) -> Iterator[Finding]:
    for place in subject.places:
        if not (group := place.wanted.vrrp):
            continue
        name = place.wanted.name
        if place.ha_state == "unwired":
            yield Finding("vrrp", "error", "keepalived waits for its HA port to be wired", _L2_AGENT, name)
        elif not place.is_serving:
            yield Finding(
                "vrrp",
                "unproven",
                f"this member is {place.ha_state}, and carries nothing",
                "run it with --cloud",
                name,
            )
        try:
            peers = ha_peers(subject.inventory, subject.question.router, group.own_address)
        except L3AgentError as error:
            yield Finding("vrrp", "warning", f"the peers are unknown: {error.cause}", None, name)
            continue
        member = VrrpMember(Interface(name, group.device), tuple(address for _, address in peers))
        if WithLivePeer([member]).put_to(subject.dataplane):
            yield Finding("vrrp", "ok", "a peer's keepalived answers", None, name)
        elif not place.is_serving:
            yield Finding(
                "vrrp",
                "error",
                "no other member answers, and this one is not active",
                "undrain a member, or start its host",
                name,
            )
        elif rivals := [host for host, _ in peers if host and _peer_state(subject, host) == "active"]:
            text = f"the member on {rivals[0]} is active too, and the two do not hear each other"
            remedy = "mend the HA network between the hosts, or drain one"
            yield Finding("vrrp", "error", text, remedy, name, hosts=(subject.here, rivals[0]))
        else:
            text = "no other member answers on the HA network, so nothing can take over"
            yield Finding("vrrp", "warning", text, "see `l3agent bindings`", name)


def features(subject: Subject) -> Iterator[Finding]:
    rows, peer = {row.namespace: row.services for row in subject.rows}, subject.question.peer
    for place, feature in itertools.product(subject.places, subject.inventory.view.agent.features):
        outside = peer if place.is_serving and peer and not place.is_behind(peer) else None
        for finding in feature.check(place.wanted, rows.get(place.wanted.name, ()), outside):
            # What fails for some peers may be the ticket's cause, unless another peer is named.
            yield replace(finding, level="warning") if finding.level == "unproven" and peer else finding


def _level(used: int, room: int) -> Level:
    return "error" if used >= _FULL * room else "warning" if used > _NEARLY_FULL * room else "ok"


def _largest_user(use: Connections) -> str:
    first = max(use.opened_by.items(), key=lambda item: item[1], default=None)
    return f", {first[1]} of them from {first[0]}" if first else ""


def connections(subject: Subject) -> Iterator[Finding]:
    most = ConnectionLimitSettings(subject.inventory.view.settings.conf).most
    fixed = subject.match and subject.match.fixed_address
    for name in [subject.place.wanted.name] if subject.place.is_serving else []:
        use = subject.dataplane.connections(name, False)
        # Listing them takes time, so it is done only if something can be short.
        if use.count > _NEARLY_FULL * min(use.limit, _SNAT_PORTS) or (fixed and 0 < most <= use.count):
            use = subject.dataplane.connections(name, True)
        level = _level(use.count, use.limit) if use.limit else "ok"
        text = f"conntrack holds {use.count} of {use.limit} connections{_largest_user(use)}"
        yield Finding(
            "conntrack", level, text, None if level == "ok" else f"raise nf_conntrack_max, or {_LIMITS}", name
        )
        if (crowd := use.largest_crowd) and (level := _level(crowd.connections, _SNAT_PORTS)) != "ok":
            text = (
                f"{crowd.address} uses {crowd.connections} of its {_SNAT_PORTS} ports for {crowd.destination}"
            )
            yield Finding("snat ports", level, text, f"give the busy VMs floating IPs, or {_LIMITS}", name)
        if fixed and 0 < most <= use.opened_by.get(fixed, 0):
            text = f"{fixed} has reached its limit of {most} connections"
            yield Finding(
                "limit", "error", text, "tell its owner, or raise [l3agent] max_connections_per_address", name
            )
