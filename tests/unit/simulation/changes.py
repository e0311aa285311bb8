"""Random changes to a cloud that uses every feature."""

import copy

from tests.functional.support.histories import History
from tests.functional.support.neutron import wire_object
from tests.functional.support.services import rule


class Changes(History):
    """`messages` collects what the features' plugins send, as (topic, method, arguments)."""

    def __init__(self, neutron, host, random):
        super().__init__(neutron, host, random)
        self.messages = []
        # Most histories keep to a few kinds of change, so that no other kind's fetch hides their faults.
        few = random.sample(self.steps, random.choice([2, 3, 5]))
        self.steps = random.choice([self.steps, few, few, [self.change_guest_added, self.change_guest_moved]])
        self._peer = neutron.router(self.externals[0], hosts=["elsewhere"])
        neutron.routers.remove(self._peer)
        # This stands in for the agent on the other network host.
        neutron.listeners = lambda: {"elsewhere": {"l3agent_vpn": [self]}}

    def _guarded(self, router_id):
        return {"connections": self.neutron.vpn_prefixes(router_id)}

    def get_vpn_prefixes(self, context, router_ids):
        return {router_id: self._guarded(router_id) for router_id in router_ids}

    def vpn_prefixes_changed(self, context, router_id, guarded):
        pass

    def create(self):
        (router,) = super().create()
        router.ha = self.random.random() < 0.4
        for change in (self.change_firewall_ports, self.change_vpn):
            if self.random.random() < 0.5:
                change(router)
        return [router]

    def _push(self, pushed):
        topic = f"neutron-vo-{pushed['versioned_object.name']}-"
        self.messages.append((topic, "push", {"resource_list": [pushed], "event_type": "updated"}))

    def push_port(self, port):
        bindings = [wire_object("PortBinding", host=port.host or "")]
        self._push(wire_object("Port", id=port.id, network_id=port.network.id, bindings=bindings))

    def _toggle(self, kind, router, **fields):
        """Give the router an object of this kind, or take away the one that it has."""
        objects = self.neutron.objects[kind]
        found = next((o for o in objects if o["versioned_object.data"]["router_id"] == router.id), None)
        if found:
            objects.remove(found)
        self._push(found or self.neutron.add_object(kind, router_id=router.id, **fields))

    def _cast_group(self, group):
        group["status"] = "PENDING_UPDATE"
        self.messages.append(
            ("firewall_agent", "update_firewall_group", {"firewall_group": copy.deepcopy(group)})
        )
        self._plugin_tells_of(group)

    def change_firewall_state(self, router):
        """neutron-fwaas casts nothing for this."""
        for group in self._groups_of(router)[:1]:
            group["admin_state_up"] = not group["admin_state_up"]
            self._plugin_tells_of(group)
        return []

    def _plugin_tells_of(self, group):
        if self.neutron.plugin:
            self.messages.append(
                ("l3agent_firewall", "firewall_group_changed", {"ids": [group["id"], *group["ports"]]})
            )

    def _groups_of(self, router):
        ports = {port.id for port in router.interfaces}
        return [group for group in self.neutron.firewall_groups if ports.intersection(group["ports"])]

    def change_ha(self, router):
        router.ha = not router.ha
        router.ha_states.clear()

    def change_forwarding(self, router):
        forwardings = self.neutron.objects["PortForwarding"]
        before = len(forwardings)
        super().change_forwarding(router)
        for pushed in forwardings[before:]:
            self._push(pushed)

    def change_gateway(self, router):
        """neutron-vpnaas refuses that while the router has a connection."""
        if not self.neutron.vpn_prefixes(router.id):
            return super().change_gateway(router)
        return []

    def change_gateway_qos(self, router):
        router.qos_policy_id = self.random.choice([None, self.neutron.qos_policy(ingress=500)])

    def change_conntrack_helper(self, router):
        self._toggle("ConntrackHelper", router, helper="tftp", protocol="udp", port=69)
        return []

    def change_ndp_proxy(self, router):
        if guests := [port for port in self._guests(router) if len(port.fixed_ips) > 1]:
            router.enable_ndp_proxy = True
            self._toggle("NDPProxy", router, port_id=guests[0].id, ip_address=guests[0].ipv6)

    def change_firewall_ports(self, router):
        """One interface joins a group, or leaves its own."""
        if router.interfaces:
            port = self.random.choice(router.interfaces).id
            if group := self.neutron.rpc_get_firewall_group_for_port(self.host, port):
                group["ports"].remove(port)
            else:
                group = self.random.choice([*self._groups_of(router), None])
                group = group or self.neutron.firewall_group([], [rule("allow", "tcp", 22)])
                group["ports"].append(port)
            self._cast_group(group)
        return []

    def change_firewall_rules(self, router):
        for group in self._groups_of(router)[:1]:
            group["ingress_rule_list"] = [rule("allow", "tcp", self.random.randrange(1, 1000))]
            self._cast_group(group)
        return []

    def change_firewall_log(self, router):
        for group in self._groups_of(router)[:1]:
            self._push(
                self.neutron.add_object("Log", resource_type="firewall_group", resource_id=group["id"])
            )
        return []

    def change_vpn(self, router):
        services = (service for service in self.neutron.vpn_services if service["router_id"] == router.id)
        if connections := [c for service in services for c in service["ipsec_site_connections"]]:
            self.neutron.delete_connection(connections[0])
        elif router.gateway and router.interfaces:
            local = router.interfaces[0].network.subnets[0].cidr
            self.neutron.site_connection(router, self._peer, [local], ["172.16.0.0/24"])
        if self.host in router.hosts:
            self.messages.append(("ipsec_agent", "vpnservice_updated", {"router": {"id": router.id}}))
        else:
            news = {"router_id": router.id, "guarded": self._guarded(router.id)}
            self.messages.append(("l3agent_vpn", "vpn_prefixes_changed", news))
        # The plugin tells the distributed components too.
        return [router] if self.neutron.plugin else []
