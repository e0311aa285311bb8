"""One random history of a host with every feature on, and what must be true of it."""

import functools
import random

from msgspec.structs import replace

from l3agent.agent import offline
from l3agent.config.settings import AgentSettings
from l3agent.errors import ServerError, ServerTimeout, ServerUnreachable
from l3agent.features import registry
from l3agent.features.vpn.state import tunnels_of
from l3agent.model.host import HostSettings
from l3agent.state.namespace import Failure
from tests.functional.support.histories import arp_updates
from tests.unit.simulation.changes import Changes
from tests.unit.simulation.fakes import FakeHost, is_periodic, unordered
from tests.unit.simulation.world import EVERY_FEATURE, EXTENSIONS, HOST, World

STEPS = 10
# Of the server and of the host, for each step, fault and restart.
MOST_CALLS, MOST_FEATURE_CALLS, MOST_PASSES = 12, 16, 6
FEATURE_CALLS = {
    *("get_firewall_group_for_port", "set_firewall_group_status"),
    *(
        "get_vpn_services_on_host",
        "update_status",
        "vpn_prefixes_changed",
        "get_vpn_prefixes",
        "get_ports",
        "bulk_pull",
        "pull",
    ),
}
ERRORS = (ServerError, ServerTimeout, ServerUnreachable)
# The topics that can fail alone, each with the features that need it.
TOPICS = {
    "q-firewall-plugin": {"firewall"},
    "ipsec_driver": {"vpn", "vpn_tunnels"},
    # The firewall's table has the rules of its log, and the others count and limit forwarded addresses.
    "q-plugin": {feature.name for feature in registry.feature_types()} | {"vpn_tunnels"},
}


def routing(wanted):
    """The parts of a namespace that no feature takes away."""
    link = wanted.fip_link
    layouts = (wanted.layout, *([link.layout] if link else ()))
    return {
        *wanted.ports,
        *wanted.addresses,
        *wanted.nat.floating,
        *(entry for layout in layouts for entry in (*layout.addresses, *layout.neighbours)),
    }


def open_devices(wanted):
    """Those that the firewall neither closes nor filters."""
    (table,) = (table for table in wanted.tables if table.feature == "firewall")
    sets = [each for part in table.parts for each in part.sets]

    def members(name):
        return {key.strip('"') for each in sets if each.name == name for key, _ in each.elements}

    return members("usable_ports") - members("filtered_ports")


class Story:
    """Most have a sound broker, and then the agent gets no resync. In half of them one topic dies."""

    def __init__(self, seed, topics=tuple(TOPICS)):
        """`topics` are those that may die."""
        chance = self.chance = random.Random(seed)
        self.broker = chance.choice(["sound", "sound", "drops connections", "loses silently"])
        mode = chance.choice(["dvr_snat", "dvr_snat", "dvr_snat", "dvr", "legacy"])
        self.world = world = World(
            chance,
            plugin=chance.random() < 0.5,
            mode=mode,
            extensions=EXTENSIONS,
            **EVERY_FEATURE,
            sync_batch_size=chance.choice([1, 2, 64]),
            resync_interval=600 * (self.broker == "loses silently"),
        )
        self.neutron, self.changes = world.neutron, Changes(world.neutron, HOST, chance)
        announced = ((self.changes.externals[seed % 2].id, "br-ex"),)
        self.host_settings = HostSettings(HOST, mode, EXTENSIONS, announced_networks=announced)
        world.settings = AgentSettings(world.conf, host=self.host_settings)
        self.failing, self.slow, self.host_fails = (chance.choice([0, rate]) for rate in (0.15, 0.2, 0.1))
        world.line.latency, world.line.fault, world.host.fault = (
            self.latency,
            self.server_fault,
            self.host_fault,
        )
        world.host.duration = lambda jobs: chance.choice([0.01, 0.01, 0.1, 2])
        world.host.wait = self.switch_wait
        # Events that come together are merged, and those with different delays change their order.
        world.host.event_delay = lambda: chance.choice([0, 0, 0, 0, 0.01, 3, None])
        world.host.wiring_delay = self.wiring_delay
        world.line.answered = self.answered
        self.events, self.last_in_order = STEPS, 0
        self.dying_topic = chance.choice([*topics, *[None] * len(TOPICS)])
        self.dying_step = chance.choice([0, chance.randrange(STEPS)])
        # The interfaces of which the server has said that they are in no firewall group.
        self.in_no_group = set()

    def answered(self, name, arguments, reply):
        if name == "get_firewall_group_for_port" and reply is None:
            self.in_no_group.add(arguments["port_id"])
        elif name == "get_firewall_groups_for_project":
            ports = {port.id for router in self.neutron.routers for port in router.interfaces}
            self.in_no_group |= ports - self.grouped()

    def latency(self, name, arguments):
        slow = self.chance.random() < self.slow
        latency = self.chance.choice([1, 5, 20, 70] if slow else [0.01, 0.05, 0.3])
        self.events += latency > 60
        return latency

    def switch_wait(self, job):
        wait = self.chance.choice([1, 12]) if self.chance.random() < self.slow else 0
        self.events += bool(wait)
        return wait

    def wiring_delay(self, device):
        self.events += 1
        return self.chance.choice([0, 0.02, 1])

    def server_fault(self, name, arguments):
        if self.chance.random() < self.failing:
            self.events += 1
            raise self.chance.choice(ERRORS)(f"{name} failed")

    def host_fault(self, job):
        if self.chance.random() < self.host_fails:
            self.events += 1
            yield Failure("the kernel said no")

    def send(self, message, *, in_order=False):
        """ARP updates and the firewall's casts keep their order. The rest come in any, and some twice."""
        loop, chance = self.world.loop, self.chance
        if self.broker != "sound" and chance.random() < 0.2:
            if self.broker == "drops connections":
                self.events += 1
                loop.after(chance.random(), self.world.agent.heartbeat.connection_troubled)
        elif in_order:
            self.last_in_order = max(self.last_in_order, loop.time + chance.choice([0, 0.02, 0.5])) + 1e-6
            loop.after(self.last_in_order - loop.time, message)
        else:
            for _ in range(chance.choice([1, 1, 2])):
                loop.after(chance.choice([0, 0.02, 0.5, 8]), message)

    def change(self):
        world, neutron, chance = self.world, self.neutron, self.chance
        neighbours, grouped = self.changes.neighbours(), self.grouped()
        here, own = set(neutron.routers_on(HOST)), {router: self.own(router) for router in neutron.routers}
        hosts = {port: port.host for port in neutron.ports}
        concerned = self.changes.step()
        for port in (port for port in neutron.ports if hosts.get(port, "new") != port.host):
            self.changes.push_port(port)
        self.in_no_group |= grouped - self.grouped()
        gone = here - set(neutron.routers_on(HOST))
        for router in concerned:
            if (
                router in here - gone
                and self.changes.last.startswith("change_guest")
                and own[router] == self.own(router)
            ):
                # Only the ARP updates tell of it.
                continue
            if neutron.plugin:
                verb = "removed" if router in gone else "updated"
                for component in ("centralized", "distributed"):
                    method = getattr(world.components, f"{component}_routers_{verb}")
                    self.send(functools.partial(method, {}, router_ids=[router.id]))
            elif router in gone and chance.random() < 0.5:
                self.send(functools.partial(world.classic.router_deleted, {}, router_id=router.id))
            else:
                self.send(functools.partial(world.notify, router))
        while self.changes.messages:
            message = self.changes.messages.pop(0)
            cast = functools.partial(world.cast, *message, world.loop.wall_time())
            self.send(cast, in_order=message[0] == "firewall_agent")
        for method, payload in arp_updates(neighbours, self.changes.neighbours()):
            self.send(functools.partial(getattr(world.classic, method), {}, payload=payload), in_order=True)

    def grouped(self):
        return {port for group in self.neutron.firewall_groups for port in group["ports"]}

    def own(self, router):
        """What a guest's arrival or move can change of its router, beside the neighbours."""
        return router in self.neutron.distributed_on(HOST), self.neutron.describe(router, HOST).get(
            "_floatingips"
        )

    def play(self):
        """Yields what went wrong."""
        world = self.world
        self.live()
        self.failing = self.slow = self.host_fails = 0
        # Retries and the resync may each come that late.
        longest_wait = 1.25 * 600
        if world.line.dead_topics:
            world.run_for(2 * longest_wait)
            yield from (f"without {self.dying_topic}: {fault}" for fault in self.faults_beside_dead_topic())
            world.line.dead_topics.clear()
        if self.dying_topic or self.broker == "loses silently":
            world.run_for(longest_wait)
        world.settle()
        yield from self.faults()

    def live(self):
        world, chance = self.world, self.chance
        self.changes.create()
        self.changes.messages.clear()
        world.start()
        for step in range(STEPS):
            if self.dying_topic and step == self.dying_step:
                world.line.dead_topics[self.dying_topic] = chance.choice(ERRORS)
            world.run_for(chance.choice([0, 0.01, 0.1, 0.5, 3, 10]))
            luck = chance.random()
            if luck < 0.05:
                self.events += 2
                world.start()
            elif luck < 0.3 and world.host.roles:
                name = chance.choice(list(world.host.roles))
                world.host.set_role(name, not world.host.roles[name])
            elif luck > 0.97:
                self.events += 2
                world.host.die()
            elif luck > 0.85 and world.host.namespaces:
                chance.choice([world.host.damage, world.host.flap])(
                    chance.choice(list(world.host.namespaces))
                )
            else:
                self.change()
        world.run_for(10)

    def expected_namespaces(self):
        """From the server's tables alone."""
        neutron, mode, names = self.neutron, self.world.settings.host.mode, set()
        for router in (router for router in neutron.routers if router.admin_state_up):
            scheduled = HOST in router.hosts
            if not router.distributed:
                names |= {router.qrouter} if scheduled and mode != "dvr" else set()
            elif mode != "legacy":
                if scheduled and mode == "dvr_snat" and (router.gateway or router.ha):
                    names.add(router.snat)
                if router in neutron.distributed_on(HOST) or (scheduled and not neutron.plugin):
                    names |= {
                        router.qrouter,
                        *([f"fip-{router.gateway.network.id}"] if router.gateway else []),
                    }
        return names

    def fresh_build(self, settings):
        fresh, listed = FakeHost(), [{"id": router.id} for router in self.neutron.routers]
        offline.converge(self.neutron, listed, settings, self.world.conf, fresh, prune=True, dry_run=False)
        return {name: job for name, job in fresh.namespaces.items() if name in self.world.host.namespaces}

    def faults_beside_dead_topic(self):
        """What does not need the topic is right, and the firewall has opened nothing on a guess."""
        namespaces, harmed = self.world.host.namespaces, TOPICS[self.dying_topic]
        yield from self.faults_of_routers()
        for name, plain in self.fresh_build(replace(self.host_settings, extensions=())).items():
            if missing := routing(plain) - routing(namespaces[name]):
                yield f"{name} lacks {missing}"
        for name, fresh in self.fresh_build(self.host_settings).items():
            if any(t.feature not in harmed and t not in namespaces[name].tables for t in fresh.tables):
                yield f"{name} has a wrong table"
        for router in self.neutron.routers:
            unsure = [port for port in router.interfaces if port.id not in self.in_no_group]
            devices = {port.device("qr") for port in unsure}
            devices |= {router.snat_ports[port.id].device("sg") for port in unsure}
            for name in namespaces.keys() & {router.qrouter, router.snat}:
                if opened := devices & open_devices(namespaces[name]):
                    yield f"{name} has opened {opened}"

    def faults(self):
        world, host = self.world, self.world.host
        yield from self.faults_of_routers()
        for name, wanted in self.fresh_build(self.host_settings).items():
            if unordered(wanted) != unordered(host.namespaces[name]):
                yield f"{name} differs from a fresh build"
        yield from self.faults_of_statuses()
        if strays := world.saved.records("vpn_guard").keys() - {name.owner_id for name in host.namespaces}:
            yield f"records remain of {strays}"
        if world.agent.tracker.fetch_errors:
            yield f"errors remain: {world.agent.tracker.fetch_errors}"
        calls = [name in FEATURE_CALLS for _, name, asked in world.line.calls if not is_periodic(name, asked)]
        for what, count, most in (
            ("calls", calls.count(False), MOST_CALLS),
            ("calls of features", calls.count(True), MOST_FEATURE_CALLS),
            ("passes", len(host.passes), MOST_PASSES),
        ):
            if count > most * self.events and not self.dying_topic:
                yield f"{count} {what} for {self.events} events"

    def faults_of_statuses(self):
        neutron, host = self.neutron, self.world.host
        here = [
            router for router in neutron.routers if host.namespaces.keys() & {router.qrouter, router.snat}
        ]
        ports = {port.id for router in here for port in router.interfaces}
        for group in neutron.firewall_groups:
            # A DVR router without a gateway cannot do what a group asks between its interfaces.
            is_stateless = any(
                r.distributed
                and not r.gateway
                and len(r.interfaces) > 1
                and {port.id for port in r.interfaces}.intersection(group["ports"])
                for r in here
            )
            if ports.intersection(group["ports"]) and group["status"] != (
                "DOWN" if not group["admin_state_up"] else "ERROR" if is_stateless else "ACTIVE"
            ):
                yield f"firewall group {group['id']} is {group['status']}"
        active = (wanted for name, wanted in host.namespaces.items() if host.roles.get(name, True))
        running = {tunnel.id for wanted in active for tunnel in tunnels_of(wanted) or ()}
        for connection in (c for service in neutron.vpn_services for c in service["ipsec_site_connections"]):
            if connection["id"] in running and connection["status"] != "ACTIVE":
                yield f"VPN connection {connection['id']} is {connection['status']}"

    def faults_of_routers(self):
        world, neutron, host = self.world, self.neutron, self.world.host
        if set(host.namespaces) != self.expected_namespaces():
            yield f"wrong namespaces: {set(host.namespaces) ^ self.expected_namespaces()}"
        if host.overlaps:
            yield f"two passes overlapped in {host.overlaps}"
        if host.unstarted:
            yield f"keepalived never started in {host.unstarted}"
        if host.damaged:
            yield f"not repaired: {host.damaged}"
        served = {ip.address for wanted in host.namespaces.values() for ip in wanted.nat.floating}
        for router in neutron.routers:
            for ip in router.floating_ips:
                network = router.gateway.network
                is_cut_off = (
                    self.host_settings.announced_device(network.id) and not network.subnets[0].gateway_ip
                )
                status = "ERROR" if is_cut_off else "ACTIVE"
                if ip.address in served and ip.port and not ip.port.migrating_to and ip.status != status:
                    yield f"floating IP {ip.address} is {ip.status}"
            if (role := host.roles.get(router.edge)) is not None and router.ha_states.get(
                HOST, "standby"
            ) != ("active" if role else "standby"):
                yield f"the server has the wrong HA state of {router.id}"
        if not world.agent.synced:
            yield "the agent is not ready"
