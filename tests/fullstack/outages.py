"""Ways to break a working address, each with what `l3agent check --cloud` must then say.

An agent repairs its own objects at once, so these change only what it does not own. Each function makes one
fault, and puts on `undo` what ends it.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

from lab import fabric
from lab.fabric import OUTSIDE, OUTSIDE_IPV4, SWITCHES
from lab.namespaces import Netns
from lab.waiting import wait_for
from tests.fullstack import base
from tests.fullstack.services import CONNECTIONS, GROUPS, KEY
from tests.fullstack.tenants import UPSTREAM, Tenant
from tests.fullstack.verdicts import BROKEN, UNPROVEN, WORKS, Question, echoing

# Every router is active on the first when a fault begins.
ACTIVE, STANDBY = "net1", "net2"
COMPUTE_HOSTS = ("cmp1", "cmp2")
VM_PORT, FORWARDED_PORT, FAR_PORT = 22, 2222, 8080
FORMS = ("floating", "SNAT", "forwarded")
RULE_NAME = "keep out"
SMALL_MTU = 1300


class ListeningTenant(Tenant):
    """Both VMs answer probes, and `inner` has a forwarded port."""

    def extend(self):
        self.forward("tcp", str(FORWARDED_PORT), str(VM_PORT))
        self.listeners = contextlib.ExitStack()
        self.listen()

    def listen(self):
        for vm in (self.inner, self.public):
            self.listeners.enter_context(echoing(vm, VM_PORT))


class Case:
    """One of a tenant's addresses, and its path. `edge` is the host where that meets the external network."""

    def __init__(self, test, tenant, form):
        self.test, self.tenant, self.form = test, tenant, form
        self.kind = tenant.name.rpartition("-")[0]
        self.vm = tenant.public if form == "floating" else tenant.inner
        self.is_distributed = form == "floating" and tenant.router["distributed"]
        self.edge = self.vm.host if self.is_distributed else tenant.lab.host(ACTIVE)
        forwarded = tenant.forwarding_ip["floating_ip_address"]
        self.public_address = {"floating": tenant.address, "forwarded": forwarded}.get(form, tenant.gateway)
        if form == "SNAT":
            words = (self.vm.ipv4, "--tcp", str(FAR_PORT))
            self.question = Question(words, self.vm, OUTSIDE_IPV4, FAR_PORT)
        elif form == "two VMs":
            self.edge, far = tenant.public.host, tenant.public.ipv4
            self.question = Question((self.vm.ipv4, far), self.vm, far, VM_PORT)
        else:
            port = VM_PORT if form == "floating" else FORWARDED_PORT
            words = (self.public_address, "--tcp", str(port))
            self.question = Question(words, OUTSIDE, self.public_address, port)

    def ask_about_peer(self, address):
        self.question = Question((self.vm.ipv4, "--peer", address), self.vm, address, VM_PORT)

    def wait_passing(self):
        wait_for(self.question.passes, f"{self.tenant.name} to reach {self.question.address}", 60)

    @property
    def namespace(self):
        """The one that translates the address."""
        return self.edge.namespace(f"qrouter-{self.tenant.id}" if self.is_distributed else self.tenant.edge)

    @property
    def floating_namespace(self):
        return self.edge.namespace(f"fip-{self.tenant.external['id']}")

    def device(self, prefix):
        """The name of the router's device on the VM's network."""
        ports = self.tenant.api.find("ports", device_id=self.tenant.id, network_id=self.vm.port["network_id"])
        (port,) = (each for each in ports if each["device_owner"].endswith("_snat") == (prefix == "sg-"))
        return f"{prefix}{port['id'][:11]}"

    @property
    def inner_device(self):
        """The one by which `namespace` reaches the VM."""
        return self.device("sg-" if self.tenant.router["distributed"] and not self.is_distributed else "qr-")

    @property
    def external_port(self):
        namespace = self.floating_namespace if self.is_distributed else self.namespace
        return next(each["ifname"] for each in namespace.show("link") if each["ifname"][:3] in ("qg-", "fg-"))


# Where a fault is.


def vm_host(case):
    return case.vm.host


def edge(case):
    return case.edge


def standby(case):
    return case.tenant.lab.host(STANDBY)


def first_hop(case):
    return case.vm.host if case.tenant.router["distributed"] else case.edge


EITHER = (vm_host, edge)


@dataclass(frozen=True)
class Fault:
    """`make` gets `undo` and each case. With `each`, it gets the host and each distinct value of that."""

    name: str
    make: Callable
    checks: tuple[str, ...]
    # The seed picks one of each.
    places: tuple[Callable, ...]
    forms: tuple[str, ...] = FORMS
    each: Callable | None = None
    verdict: str = BROKEN
    # The kinds whose address it breaks. For the others it is off the path.
    kinds: tuple[str, ...] = ("legacy", "ha", "dvr", "dvr-ha")
    harmless: bool = False
    # It needs an address whose path has two hosts.
    tunnelled: bool = False
    # Whom the cause names: that "host", "a link" that ends there, any host of "the path", or "anyone".
    blames: str = "host"
    text: str = ""
    # It cuts the HA network too, so that a standby may take over.
    splits: bool = False
    # Ports are wired or bound anew after it.
    rewires: bool = False


FAULTS: list[Fault] = []


def fault(name, checks, places, *arguments, **fields):
    """Register a function, which gets `arguments` last."""

    def register(function):
        def make(*first):
            function(*first, *arguments)

        at = places if isinstance(places, tuple) else (places,)
        FAULTS.append(Fault(name, make, tuple(filter(None, checks.split(", "))), at, **fields))
        return function

    return register


host_fault = functools.partial(fault, each=lambda case: ())
path_fault = functools.partial(host_fault, tunnelled=True)
tunnel_fault = functools.partial(path_fault, blames="a link")
harmless = functools.partial(path_fault, harmless=True, verdict=WORKS)
HA_KINDS, DVR_KINDS = ("ha", "dvr-ha"), ("dvr", "dvr-ha")


def change(undo, netns, command, reverse):
    netns.ip(command)
    undo.callback(netns.ip, reverse)


@fault("nothing", "", edge, harmless=True, verdict=WORKS)
@fault("nothing, between two VMs", "", edge, harmless=True, verdict=WORKS, forms=("two VMs",))
def nothing(undo, case):
    pass


# The tunnels.


@tunnel_fault("compute host's tunnels cut", "tunnel", vm_host, "")
@tunnel_fault("network host's tunnels cut", "tunnel", edge, "", splits=True)
@tunnel_fault("compute host's VXLAN port blocked", "tunnel", vm_host, "udp dport 4789")
def cut_underlay(undo, host, only):
    undo.enter_context(fabric.silenced(SWITCHES, f"{host.name}-und", [f"{host.name}-und"], only))


@tunnel_fault("compute host's tunnels cut outwards", "tunnel", vm_host, "saddr")
@tunnel_fault("compute host's tunnels cut inwards", "tunnel", vm_host, "daddr")
def cut_one_way(undo, host, field):
    cut_underlay(undo, host, f"ip {field} {host.tunnel_address}")


@tunnel_fault("active member cut off from the compute hosts", "tunnel", edge, "both")
@tunnel_fault("network host's tunnels cut outwards", "tunnel", edge, "out")
@harmless("standby cut off from the compute hosts", "standby", standby, "both", kinds=HA_KINDS)
@host_fault(
    "tunnel between two VMs cut", "tunnel", edge, "both", forms=("two VMs",), kinds=DVR_KINDS, blames="a link"
)
def cut_from_compute_hosts(undo, host, ways):
    own = host.tunnel_address
    others = [base.shared_lab().host(name).tunnel_address for name in COMPUTE_HOSTS if name != host.name]
    pairs = [f"{own} . {other}" for other in others]
    pairs += [f"{other} . {own}" for other in others if ways == "both"]
    cut_underlay(undo, host, f"ip saddr . ip daddr {{ {', '.join(pairs)} }}")


@tunnel_fault("small underlay MTU at the compute host", "mtu", vm_host, "und")
@tunnel_fault("small underlay MTU at the network host", "mtu", edge, "und")
@host_fault("small MTU on the external network", "mtu", edge, "ext")
def shrink_mtu(undo, host, network):
    command = f"link set {host.name}-{network} mtu"
    change(undo, SWITCHES, f"{command} {SMALL_MTU}", f"{command} 1500")


# The switch.


def ofctl(host, *words, stdin=""):
    return host.run("ovs-ofctl", "-O", "OpenFlow14", *words, stdin=stdin)


@tunnel_fault("compute host's br-tun flows lost", "flows", vm_host, "br-tun")
@tunnel_fault("network host's br-tun flows lost", "flows", edge, "br-tun", splits=True)
@host_fault("br-ex flows lost", "flows", edge, "br-ex")
def lose_flows(undo, host, bridge):
    host.freeze_resting_ovs_agent()
    undo.callback(host.ovs_agent.signal, "CONT")
    flows = ofctl(host, "--no-stats", "--no-names", "dump-flows", bridge)
    ofctl(host, "del-flows", bridge)
    undo.callback(ofctl, host, "add-flows", bridge, "-", stdin=flows)


@fault("foreign flow on br-int", "flows", vm_host, "")
@fault("foreign flow on br-int for IP alone", "flows", vm_host, "ip,")
def drop_vms_frames(undo, case, only):
    add_dropping_flow(undo, case.vm.host, f"{only}dl_src={case.vm.port['mac_address']}")


@fault("foreign flow on the network host's br-int", "flows", edge, tunnelled=True)
def drop_routers_frames(undo, case):
    add_dropping_flow(undo, case.edge, f"in_port={case.inner_device}")


def add_dropping_flow(undo, host, match):
    flow = f"table=0,priority=999,{match}"
    ofctl(host, "add-flow", "br-int", f"{flow},actions=drop")
    undo.callback(ofctl, host, "--strict", "del-flows", "br-int", flow)


@harmless("dead OVS agent with its flows intact", "", EITHER, rewires=True)
def kill_ovs_agent(undo, host):
    host.freeze_resting_ovs_agent()
    host.ovs_agent.kill()
    undo.callback(wait_for, host.ovs_agent_rests, f"the OVS agent of {host.name}")
    undo.callback(host.resume_ovs_agent)


@host_fault("dead OVS agent and an unwired VM", "vlan, port", vm_host, rewires=True)
def plug_with_no_ovs_agent(undo, host):
    kill_ovs_agent(undo, host)
    for tap in (port for port in host.ovs_ports() if port.startswith("tap")):
        ids = host.vsctl(f"get Interface {tap} external_ids").replace(" ", "")
        host.vsctl(f"del-port {tap}")
        host.vsctl(f"add-port br-int {tap} -- set Interface {tap} external_ids={ids}")


@fault("tap unplugged", "port", vm_host, rewires=True)
def unplug_tap(undo, case):
    case.vm.host.vsctl(f"del-port {case.vm.tap}")
    undo.callback(case.vm.plug, case.vm.port)


@fault("tap down", "port", vm_host)
def set_tap_down(undo, case):
    change(undo, case.vm.host.netns, f"link set {case.vm.tap} down", f"link set {case.vm.tap} up")


@host_fault("tap on a wrong VLAN", "vlan", vm_host, 999, each=lambda case: (case.vm.tap,))
@host_fault("qg- or fg- on the dead VLAN", "vlan", edge, 4095, each=lambda case: (case.external_port,))
@host_fault("qg- or fg- on a wrong VLAN", "vlan", edge, 999, each=lambda case: (case.external_port,))
@path_fault("sg- or qr- on the dead VLAN", "vlan", edge, 4095, each=lambda case: (case.inner_device,))
@host_fault(
    "qr- on a wrong VLAN",
    "vlan",
    first_hop,
    999,
    each=lambda case: (case.device("qr-"),),
    forms=("floating", "SNAT"),
)
def retag(undo, host, port, tag):
    undo.callback(host.vsctl, f"set Port {port} tag={host.vsctl(f'get Port {port} tag')}")
    host.vsctl(f"set Port {port} tag={tag}")


# The uplink, and what lies beyond it.


@host_fault("uplink loses every frame", "uplink, gateway", edge)
@path_fault("active member's uplink dead", "uplink, gateway", edge)
@harmless("standby's uplink dead", "standby", standby, kinds=HA_KINDS)
def silence_uplink(undo, host):
    undo.enter_context(fabric.silenced(SWITCHES, f"{host.name}-ext", [f"{host.name}-ext"]))


@host_fault("uplink has no carrier", "uplink", edge)
def pull_uplink(undo, host):
    change(undo, SWITCHES, f"link set {host.name}-ext down", f"link set {host.name}-ext up")


@host_fault("uplink not in br-ex", "uplink", edge)
def remove_uplink(undo, host):
    host.vsctl("del-port br-ex ext")
    undo.callback(host.vsctl, "add-port br-ex ext")


@host_fault("upstream gateway gone", "gateway", edge)
def remove_upstream_gateway(undo, host):
    # The hosts share it.
    if OUTSIDE.run("sh", "-c", f"ip address delete {UPSTREAM}/24 dev ext && echo gone", check=False):
        undo.callback(OUTSIDE.ip, f"address add {UPSTREAM}/24 dev ext")


@fault("stale ARP entry upstream", "upstream", edge, "02:00:00:00:00:99")
def pin_upstream(undo, case, mac):
    entry = f"{case.public_address} dev ext"
    change(undo, OUTSIDE, f"neighbour replace {entry} lladdr {mac} nud permanent", f"neighbour del {entry}")


@fault("duplicate address", "duplicate", edge)
@fault("duplicate floating IP", "duplicate", edge, forms=("floating",))
def duplicate(undo, case):
    name = f"twin{case.tenant.number}"
    twin = Netns.create(f"lab-{name}")
    undo.callback(twin.delete)
    fabric.wire(name, twin, "ext")
    undo.callback(fabric.unwire, name)
    twin.ip(f"address add {case.public_address}/24 dev ext")
    # Or whichever spoke last would have the traffic.
    pin_upstream(undo, case, twin.show("link show ext")[0]["address"])


@fault("blackhole route upstream", "upstream", edge)
def blackhole(undo, case):
    route = f"blackhole {case.public_address}"
    change(undo, OUTSIDE, f"route add {route}", f"route delete {route}")


# The VM.


def default_route(case):
    return f"default via {case.vm.ipv4.rpartition('.')[0]}.1"


@fault("VM off", "vm, port", vm_host)
def stop_vm(undo, case):
    undo.callback(case.vm.ip, f"route replace {default_route(case)}")
    change(undo, case.vm, "link set eth0 down", "link set eth0 up")


@fault("VM hung", "vm", vm_host, "")
@fault("VM's own firewall", "vm", vm_host, "meta protocol ip", verdict=UNPROVEN)
def silence_vm(undo, case, only):
    undo.enter_context(fabric.silenced(case.vm, "vm", ["eth0"], only))


@fault("VM without its address", "vm", vm_host)
def remove_vms_address(undo, case):
    undo.callback(case.vm.ip, f"route replace {default_route(case)}")
    address = f"{case.vm.ipv4}/24 dev eth0"
    change(undo, case.vm, f"address delete {address}", f"address add {address}")


@fault("VM without a default route", "vm", vm_host, verdict=UNPROVEN)
def remove_vms_route(undo, case):
    change(undo, case.vm, "route delete default", f"route add {default_route(case)}")


@fault("nothing listens", "service", vm_host, forms=("floating", "forwarded"))
def stop_listening(undo, case):
    case.tenant.listeners.close()
    undo.callback(case.tenant.listen)


# Other programs in the router's namespaces.


@fault("foreign nftables rule towards the VM", "rules", edge, "daddr")
@fault("foreign nftables rule from the VM", "rules", edge, "saddr")
def add_nftables_rule(undo, case, field):
    chain = f"chain guard {{\ntype filter hook forward priority 5\nip {field} {case.vm.ipv4} drop\n}}"
    case.namespace.run("nft", "--file", "-", stdin=f"table ip other {{\n{chain}\n}}\n")
    undo.callback(case.namespace.run, "nft", "delete table ip other")


@fault("foreign iptables rule towards the VM", "rules", edge, "--destination")
@fault("foreign iptables rule from the VM", "rules", edge, "--source")
def add_iptables_rule(undo, case, flag):
    rule = ("FORWARD", flag, case.vm.ipv4, "--jump", "DROP")
    case.namespace.run("iptables", "--insert", *rule)
    undo.callback(case.namespace.run, "iptables", "--delete", *rule)


@fault("netdev rule on fpr- or qg-", "rules, path, reply", edge, forms=("floating",))
def add_netdev_rule(undo, case):
    namespace = case.floating_namespace if case.is_distributed else case.namespace
    device = f"fpr-{case.tenant.id[:10]}" if case.is_distributed else case.external_port
    undo.enter_context(fabric.silenced(namespace, case.tenant.name, [device]))


@fault("tc queue that drops all", "rules, path, reply", edge)
def add_dropping_queue(undo, case):
    device = f"rfp-{case.tenant.id[:10]}" if case.is_distributed else case.inner_device
    case.namespace.run("tc", "qdisc", "add", "dev", device, "root", "pfifo", "limit", 0)
    undo.callback(case.namespace.run, "tc", "qdisc", "delete", "dev", device, "root")


# What a tenant does through the API.


def update(undo, case, collection, id, **fields):
    api = case.tenant.api
    before = api.show(collection, id)
    api.update(collection, id, **fields)
    undo.callback(api.update, collection, id, **{name: before[name] for name in fields})


def create(undo, case, collection, **fields):
    resource = case.tenant.api.create(collection, **fields)
    undo.callback(case.tenant.api.delete, collection, resource["id"])
    return resource["id"]


@fault("port disabled", "binding", vm_host, rewires=True)
def disable_port(undo, case):
    update(undo, case, "ports", case.vm.id, admin_state_up=False)


@fault("router disabled", "state, binding", edge, blames="anyone", rewires=True)
def disable_router(undo, case):
    update(undo, case, "routers", case.tenant.id, admin_state_up=False)


@fault("floating IP disassociated", "association", edge, forms=("floating",), blames="anyone")
def disassociate(undo, case):
    update(undo, case, "floatingips", case.tenant.floating_ip["id"], port_id=None)


@fault("gateway removed", "state, binding, path", edge, forms=("SNAT",), blames="anyone", rewires=True)
def remove_gateway(undo, case):
    tenant = case.tenant
    disassociate(undo, case)
    forwardings = f"floatingips/{tenant.forwarding_ip['id']}/port_forwardings"
    tenant.api.delete(forwardings, tenant.api.find(forwardings)[0]["id"])
    undo.callback(tenant.forward, "tcp", str(FORWARDED_PORT), str(VM_PORT))
    update(undo, case, "routers", tenant.id, external_gateway_info={})


@fault("next hop that is nobody's", "next hop", first_hop, False, forms=("floating",), blames="the path")
@fault("next hop that is hung", "next hop", edge, True, forms=("floating",), blames="anyone")
def route_to_dead_hop(undo, case, has_port):
    """The route first leads to `inner`, which has the far address."""
    tenant, hop, far = case.tenant, case.tenant.inner, f"10.{case.tenant.number}.9.1"

    def route_by(address):
        routes = [{"destination": f"10.{tenant.number}.9.0/24", "nexthop": address}]
        update(undo, case, "routers", tenant.id, routes=routes)

    change(undo, hop, f"address add {far} dev lo", f"address delete {far}/32 dev lo")
    route_by(hop.ipv4)
    case.ask_about_peer(far)
    case.wait_passing()
    if has_port:
        undo.enter_context(fabric.silenced(hop, "vm", ["eth0"]))
    else:
        taken = {fixed["ip_address"] for port in tenant.api.find("ports") for fixed in port["fixed_ips"]}
        route_by(min({f"10.{tenant.number}.0.{octet}" for octet in range(2, 20)} - taken))


@fault("tenant's firewall", "firewall", first_hop, blames="the path", text=RULE_NAME)
def deny_in_firewall(undo, case):
    api, port = case.tenant.api, FAR_PORT if case.form == "SNAT" else VM_PORT
    denied = {"name": RULE_NAME, "action": "deny", "protocol": "tcp", "destination_port": str(port)}
    rules = [create(undo, case, "fwaas/firewall_rules", **each) for each in (denied, {"action": "allow"})]
    policy = create(undo, case, "fwaas/firewall_policies", firewall_rules=rules)
    ports = api.find("ports", device_id=case.tenant.id, network_id=case.vm.port["network_id"])
    group = create(
        undo,
        case,
        GROUPS,
        name=case.tenant.name,
        ports=[each["id"] for each in ports if "interface" in each["device_owner"]],
        ingress_firewall_policy_id=policy,
        egress_firewall_policy_id=policy,
    )
    undo.callback(case.test.wait_status, "INACTIVE", GROUPS, {"id": group})
    undo.callback(api.update, GROUPS, group, ports=[])
    case.test.wait_status("ACTIVE", GROUPS, {"id": group})


@fault("VPN with a wrong key", "VPN", edge, forms=("SNAT",))
def mistype_vpn_key(undo, case):
    """The routers pair up, and the first of each pair makes both ends."""
    test, tenant = case.test, case.tenant
    other = test.tenants[(tenant.number + 1) % 4]
    case.ask_about_peer(other.inner.ipv4)
    if tenant.number > other.number:
        return
    ends = test.tunnel(tenant, other, first="response-only")
    for end in ends:
        undo.callback(test.api.delete, "vpn/vpnservices", end["vpnservice_id"])
        undo.callback(test.api.delete, CONNECTIONS, end["id"])
    test.wait_status("ACTIVE", CONNECTIONS, *ends)
    case.wait_passing()
    test.api.update(CONNECTIONS, ends[1]["id"], psk=f"not-{KEY}")
    test.wait_status("DOWN", CONNECTIONS, *ends)


# Hosts that cannot be asked.


@harmless("silent L3 agent at the gateway", "agent", edge, verdict=UNPROVEN)
@harmless("silent L3 agent at the VM", "agent", vm_host, verdict=UNPROVEN, kinds=DVR_KINDS)
@harmless("silent L3 agent off the path", "", standby, kinds=())
def pause_agent(undo, host):
    undo.enter_context(base.paused(host.name))


@harmless(
    "stock agent",
    "agent",
    vm_host,
    verdict=UNPROVEN,
    kinds=DVR_KINDS,
    forms=("SNAT", "forwarded"),
    rewires=True,
)
def hand_back(undo, host):
    undo.callback(host.wait_ready)
    undo.callback(base.shared_lab().restart_agent, host)
    base.shared_lab().restart_agent(host, "stock")
    host.wait_ready()
