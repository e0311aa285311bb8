"""A scripted Neutron server. It is a transport, so the agent's own RPC code talks to it."""

import json
import threading

from l3agent.errors import ServerError, ServerTimeout
from l3agent.rpc.transport import Unsupported
from tests.functional.support.resources import NEEDS_BINDING, Network, Router, Subnet, new_id
from tests.functional.support.services import Services


def wire_object(name, **data):
    return {
        "versioned_object.name": name,
        "versioned_object.namespace": "versionedobjects",
        "versioned_object.data": data,
    }


class Neutron(Services):
    def __init__(self, plugin=False):
        super().__init__()
        self.plugin = plugin
        # The plugin of the first release does not name itself among the service plugins.
        # The calls that a stock server would have logged with a traceback.
        self.refused = []
        self.routers = []
        # Guests' ports. One with a host is serviceable there.
        self.ports = []
        # Agent modes by host name.
        self.modes = {}
        # By host name and network id.
        self.agent_gateways = {}
        # Versioned objects in wire format, by type.
        self.objects = {
            "PortForwarding": [],
            "QosPolicy": [],
            "ConntrackHelper": [],
            "NDPProxy": [],
            "Log": [],
        }
        self.ha_network = Network([Subnet("169.254.192.0/18", None)])
        # What agents have reported: (method name, arguments), in order.
        self.reports = []
        self.heartbeat_reply = "alive"
        # Faults: called with the method's name and arguments, before the reply is built and after.
        self.before_call = self.after_call = lambda name, arguments: None
        # Returns the endpoints of each running agent, by host and topic.
        self.listeners = dict
        # Hold it to make several changes look like one.
        self.lock = threading.RLock()

    def network(self, *subnets, mtu=1500, scopes=None):
        """Each subnet is a CIDR or a Subnet."""
        return Network([s if isinstance(s, Subnet) else Subnet(s) for s in subnets], mtu, scopes or {})

    def router(self, external, *networks, hosts, **attributes):
        vr_id = max((router.vr_id for router in self.routers), default=0) % 255 + 1
        router = Router([getattr(host, "name", host) for host in hosts], vr_id=vr_id, **attributes)
        router.set_gateway(external)
        for network in networks:
            router.add_interface(network)
        self.routers.append(router)
        return router

    def port(self, network, host=None):
        self.ports.append(network.port("compute:nova", getattr(host, "name", host)))
        return self.ports[-1]

    def add_object(self, kind, **data):
        self.objects[kind].append(wire_object(kind, id=new_id(), **data))
        return self.objects[kind][-1]

    def forward(self, floating_ip, protocol, ports, address, internal_ports):
        """Ports are a number or `low:high`."""
        return self.add_object(
            "PortForwarding",
            floatingip_id=floating_ip.id,
            router_id=next(router.id for router in self.routers if floating_ip in router.floating_ips),
            floating_ip_address=floating_ip.address,
            protocol=protocol,
            external_port_range=str(ports),
            internal_ip_address=address,
            internal_port_range=str(internal_ports),
        )

    def qos_policy(self, burst=0, **kbps_by_direction):
        """Returns its id."""
        rules = [
            wire_object(
                "QosBandwidthLimitRule", id=new_id(), direction=direction, max_kbps=kbps, max_burst_kbps=burst
            )
            for direction, kbps in kbps_by_direction.items()
        ]
        return self.add_object("QosPolicy", rules=rules)["versioned_object.data"]["id"]

    def centralized_on(self, host):
        return [router for router in self.routers if host in router.hosts]

    def _served_on(self, host):
        served = {port.network for port in self.ports if host in (port.host, port.migrating_to)}
        return [router for router in self.routers if router.distributed and router.networks & served]

    def _related(self, routers):
        seeds = {}
        for router in routers:
            for network in router.networks:
                seeds.setdefault(network, set()).add(router)
        distributed = (router for router in self.routers if router.distributed)
        return [r for r in distributed if any(seeds.get(network, set()) - {r} for network in r.networks)]

    def distributed_on(self, host):
        if self.modes[host] == "legacy":
            return []
        served = self._served_on(host)
        return list(dict.fromkeys(served + self._related(served + self.centralized_on(host))))

    def routers_on(self, host):
        return list(dict.fromkeys(self.centralized_on(host) + self.distributed_on(host)))

    def _floating_ips(self, router, host):
        for ip in router.floating_ips:
            if ip.port and not router.distributed:
                yield ip.describe()
            elif ip.port and self.modes.get(ip.port.host) in ("dvr", "dvr_snat"):
                if host in (ip.port.host, ip.port.migrating_to):
                    yield ip.describe() | {"host": ip.port.host, "dest_host": ip.port.migrating_to}
            elif ip.port and self.modes[host] != "dvr":
                yield ip.describe() | {"host": NEEDS_BINDING, "dvr_snat_bound": True}

    def describe(self, router, host):
        reply = {
            "id": router.id,
            "name": router.name,
            "project_id": "project",
            "admin_state_up": router.admin_state_up,
            "distributed": router.distributed,
            "ha": router.ha,
            "ha_vr_id": router.vr_id if router.ha else 0,
            "enable_ndp_proxy": router.enable_ndp_proxy,
            "routes": [{"destination": to, "nexthop": via} for to, via in router.routes],
            "external_gateway_info": None,
            "gw_port_host": None,
            "_interfaces": [port.describe() for port in router.interfaces],
        }
        if router.gateway:
            network = router.gateway.network
            agent_gateway = self.agent_gateways.get((host, network.id))
            reply |= {
                "gw_port": router.gateway.describe(),
                "gw_port_host": next(iter(router.hosts), None),
                "enable_snat": router.enable_snat,
                "external_gateway_info": {"network_id": network.id, "qos_policy_id": router.qos_policy_id},
                "_floatingips": list(self._floating_ips(router, host)),
                "_pf_floatingips": [ip.describe() for ip in router.floating_ips if not ip.port],
                "_snat_router_interfaces": [port.describe() for port in router.active_snat_ports],
                "_floatingip_agent_interfaces": [agent_gateway.describe()] if agent_gateway else [],
            }
        if router.ha and host in router.hosts:
            if host not in router.ha_ports:
                router.ha_ports[host] = self.ha_network.port("network:router_ha_interface", host)
            reply["_ha_interface"] = router.ha_ports[host].describe()
            reply["_ha_state"] = router.ha_states.get(host, "standby")
            if router.gateway and router.bound_to:
                reply["gw_port"]["binding:host_id"] = router.bound_to
        return reply | router.overrides

    def _describe_all(self, routers, host, router_ids):
        asked = set(router_ids or ())
        return [self.describe(r, host) for r in routers if r.admin_state_up and (not asked or r.id in asked)]

    def call(self, method, arguments, timeout=None):
        self.before_call(method.name, arguments)
        if method.is_for_agents:
            return self._call_agents(method, json.loads(json.dumps(arguments)))
        if method.namespace and not self.plugin:
            self.refused.append(method.name)
            raise Unsupported(f"{method.name}: UnsupportedVersion")
        with self.lock:
            reply = json.loads(json.dumps(getattr(self, f"rpc_{method.name}")(**arguments)))
        self.after_call(method.name, arguments)
        return reply

    def _call_agents(self, method, arguments):
        """The broker's part in a message from one agent to others."""
        hosts = self.listeners() if method.fanout else [method.server]
        if not method.fanout and method.server not in self.listeners():
            raise ServerTimeout(f"{method.name}: no answer")
        replies = [getattr(self.listeners()[h][method.topic][0], method.name)({}, **arguments) for h in hosts]
        return None if method.fanout else json.loads(json.dumps(replies[0]))

    def rpc_get_service_plugin_list(self):
        return [
            *(["VPN"] if self.has_vpn else []),
            "CORE",
            "L3_ROUTER_NAT",
            *(["l3_components"] if self.plugin else []),
        ]

    def rpc_get_router_ids(self, host):
        return [router.id for router in self.routers_on(host)]

    def rpc_sync_routers(self, host, router_ids):
        """As in stock: it adds related routers unasked, but not if all that are asked for are bound here."""
        if not router_ids:
            return self._describe_all(self.routers_on(host), host, None)
        asked = set(router_ids)
        found = [router for router in self.centralized_on(host) if router.id in asked]
        if len(found) < len(asked) and self.modes[host] != "legacy":
            served = self._served_on(host)
            found += [router for router in served + self._related(served) if router.id in asked]
            found += self._related(found)
        return self._describe_all(dict.fromkeys(found), host, None)

    def rpc_get_ports_by_subnet(self, host, subnet_id):
        ports = [port for port in self.ports if port.host]
        ports += [port for router in self.routers for port in router.active_snat_ports]
        return [port.describe() for port in ports if any(s.id == subnet_id for s in port.fixed_ips.values())]

    def rpc_get_ports(self, filters):
        held = [(port, f"vm-{port.id}", port.host) for port in self.ports]
        held += [(port, host, host) for (host, _), port in self.agent_gateways.items()]
        for router in self.routers:
            central = router.bound_to or next(iter(router.hosts), "")
            own = filter(None, (router.gateway, *router.active_snat_ports, *router.interfaces))
            held += [(port, router.id, port.host or central) for port in own]
            held += [(port, router.id, host) for host, port in router.ha_ports.items()]
        distributed = {port for router in self.routers if router.distributed for port in router.interfaces}
        found = [
            port.describe()
            | {"device_id": device, "binding:host_id": host, "binding:vif_type": port.vif_type}
            | {"project_id": port.project_id}
            | ({"device_owner": "network:router_interface_distributed"} if port in distributed else {})
            for port, device, host in held
        ]
        for key, values in filters.pop("fixed_ips", {}).items():
            found = [port for port in found if any(ip[key] in values for ip in port["fixed_ips"])]
        return [port for port in found if all(port[key] in values for key, values in filters.items())]

    def rpc_get_agent_gateway_port(self, host, network_id):
        network = next(
            (r.gateway.network for r in self.routers if r.gateway and r.gateway.network.id == network_id),
            None,
        )
        if network is None:
            raise ServerError("get_agent_gateway_port: the server raised DBReferenceError")
        if (host, network_id) not in self.agent_gateways:
            self.agent_gateways[host, network_id] = network.port("network:floatingip_agent_gateway", host)
        return self.agent_gateways[host, network_id].describe()

    def rpc_delete_agent_gateway_port(self, host, network_id):
        self.agent_gateways.pop((host, network_id), None)

    def rpc_bulk_pull(self, resource_type, version, filter_kwargs):
        if resource_type == "Port" and "device_owner" in filter_kwargs:
            found = [
                wire_object(
                    "Port",
                    device_id=router.id,
                    bindings=[wire_object("PortBinding", host=port.host)],
                    **port.describe(),
                )
                for router in self.routers
                for port in filter(None, (*router.ha_ports.values(), router.gateway))
            ]
        elif resource_type == "Port":
            found = [
                wire_object("Port", id=port.id, bindings=[wire_object("PortBinding", host=port.host or "")])
                for port in self.ports
            ]
        elif resource_type == "Subnet":
            found = [
                wire_object("Subnet", network_id=network.id, segment_id=s.segment_id, **s.describe())
                for network in {router.gateway.network for router in self.routers if router.gateway}
                for s in network.subnets
            ]
        elif resource_type == "Agent":
            found = [
                wire_object(
                    "Agent",
                    host=host,
                    agent_type="L3 agent",
                    admin_state_up=host not in self.disabled,
                    configurations=json.dumps(
                        {"agent_mode": mode, "shares_vpn_prefixes": host not in self.stock_hosts}
                    ),
                )
                for host, mode in self.modes.items()
            ]
        else:
            found = self.objects[resource_type]
        return [o for o in found if all(o["versioned_object.data"][k] in v for k, v in filter_kwargs.items())]

    def rpc_pull(self, resource_type, version, resource_id):
        return next(iter(self.rpc_bulk_pull(resource_type, version, {"id": [resource_id]})), None)

    def rpc_report_state(self, agent_state, time):
        self.reports.append(("report_state", agent_state["agent_state"]))
        reply, self.heartbeat_reply = self.heartbeat_reply, "alive"
        return reply

    def rpc_update_floatingip_statuses(self, router_id, fip_statuses):
        self.reports.append(("update_floatingip_statuses", fip_statuses))
        for ip in (ip for router in self.routers for ip in router.floating_ips):
            ip.status = fip_statuses.get(ip.id, ip.status)

    def rpc_update_ha_routers_states(self, host, states):
        self.reports.append(("update_ha_routers_states", {"host": host, "states": states}))
        for router in self.routers:
            if router.id in states:
                router.ha_states[host] = states[router.id]
                router.bound_to = host if states[router.id] == "active" else router.bound_to

    def rpc_get_host_ha_router_count(self, host):
        return sum(router.ha for router in self.centralized_on(host))

    def rpc_update_all_ha_network_port_statuses(self, host):
        self.reports.append(("update_all_ha_network_port_statuses", host))

    def rpc_get_capabilities(self):
        return {"version": "1.0", "features": []}

    def rpc_get_centralized_router_ids(self, host, auto_schedule=False):
        return [router.id for router in self.centralized_on(host)]

    def rpc_get_distributed_router_ids(self, host):
        return [router.id for router in self.distributed_on(host)]

    def rpc_sync_centralized_routers(self, host, router_ids):
        return self._with_vpn_prefixes(self._describe_all(self.centralized_on(host), host, router_ids))

    def _with_vpn_prefixes(self, replies):
        for reply in (reply for reply in replies if self.has_vpn and "gw_port" in reply):
            reply["_vpn_prefixes"] = self.vpn_prefixes(reply["id"])
        return replies

    def rpc_sync_distributed_routers(self, host, router_ids):
        replies = self._describe_all(self.distributed_on(host), host, router_ids)
        for reply in replies:
            subnets = [subnet["id"] for port in reply["_interfaces"] for subnet in port["subnets"]]
            reply["_neighbours"] = {subnet: self._neighbours(host, subnet) for subnet in subnets}
        return self._with_vpn_prefixes(replies)

    def _neighbours(self, host, subnet_id):
        found = []
        for port in self.rpc_get_ports_by_subnet(host, subnet_id):
            own = [ip["ip_address"] for ip in port["fixed_ips"] if ip["subnet_id"] == subnet_id]
            found += [
                pair
                for pair in port["allowed_address_pairs"]
                if "/" not in pair["ip_address"] and (":" in pair["ip_address"]) == (":" in own[0])
            ]
            found += [{"ip_address": ip, "mac_address": port["mac_address"]} for ip in own]
        return found

    def rpc_release_agent_gateway_ports(self, host):
        used = {router.gateway.network.id for router in self.distributed_on(host) if router.gateway}
        for key in [key for key in self.agent_gateways if key[0] == host and key[1] not in used]:
            del self.agent_gateways[key]
