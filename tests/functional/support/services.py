"""The scripted server's side of the firewall, its log and the VPN."""

import copy
import datetime
import time

from l3agent.errors import ServerError
from tests.functional.support.resources import new_id

FIREWALL = {"agent": {"extensions": "fwaas_v2"}}
STRONGSWAN = {"vpnagent": {"vpn_device_driver": "strongswan_ipsec.StrongSwanDriver"}}
KEY = "hush-hush-hush"


def rule(action="allow", protocol=None, port=None, version=4, **fields):
    plain = {"source_ip_address": None, "destination_ip_address": None, "source_port": None}
    port = port and str(port)
    fixed = {"id": new_id(), "enabled": True, "action": action, "ip_version": version, "protocol": protocol}
    return fixed | plain | {"destination_port": port} | fields


def both_families(*arguments, **fields):
    return [rule(*arguments, version=version, **fields) for version in (4, 6)]


def context_at(seconds):
    """A request's context, with its time as Neutron writes it."""
    return {"timestamp": str(datetime.datetime.fromtimestamp(seconds, datetime.UTC).replace(tzinfo=None))}


class Services:
    """Resources are the dicts that the server sends."""

    def __init__(self):
        self.firewall_groups, self.vpn_services = [], []
        # Whether the server lists the VPN plugin. The first connection turns it on.
        self.has_vpn = False
        # Hosts whose L3 agent is disabled, and those that have the stock agent.
        self.disabled, self.stock_hosts = set(), set()

    def firewall_group(self, ports, ingress=(), egress=(), **fields):
        group = {
            "id": new_id(),
            "name": "wall",
            "project_id": "project",
            "admin_state_up": True,
            "status": "PENDING_CREATE",
            "ports": [port.id for port in ports],
            "ingress_firewall_policy_id": new_id() if ingress else None,
            "egress_firewall_policy_id": new_id() if egress else None,
            "ingress_rule_list": list(ingress),
            "egress_rule_list": list(egress),
        }
        self.firewall_groups.append(group | fields)
        return self.firewall_groups[-1]

    def update_group(self, agents, group, *, commit=True, now=time.time, **fields):
        """Cast the change to these agents. Returns the group as it is cast."""
        changed = group if commit else copy.deepcopy(group)
        changed.update(fields, status="PENDING_UPDATE")
        for agent in agents:
            (endpoint,) = agent.endpoints["firewall_agent"]
            endpoint.update_firewall_group(
                context_at(now()), firewall_group=copy.deepcopy(changed), host="server"
            )
        return changed

    def rpc_get_firewall_group_for_port(self, host, port_id, **_):
        return next((group for group in self.firewall_groups if port_id in group["ports"]), None)

    def rpc_get_firewall_groups_for_project(self, host, **_):
        return [
            group | {"add-port-ids": group["ports"], "del-port-ids": []} for group in self.firewall_groups
        ]

    def rpc_set_firewall_group_status(self, host, fwg_id, status, **_):
        self.reports.append(("set_firewall_group_status", status))
        for group in self.firewall_groups:
            group["status"] = status if group["id"] == fwg_id else group["status"]

    def rpc_firewall_group_deleted(self, host, fwg_id):
        self.firewall_groups = [group for group in self.firewall_groups if group["id"] != fwg_id]

    def site_connection(self, router, peer, local, remote, *, ike=(), ipsec=(), **fields):
        """`peer` is the other router. `local` and `remote` are lists of prefixes."""
        self.has_vpn = True
        service = next((s for s in self.vpn_services if s["router_id"] == router.id), None)
        if service is None:
            service = {
                "id": new_id(),
                "router_id": router.id,
                "project_id": "project",
                "admin_state_up": True,
            }
            self.vpn_services.append(
                service := service | {"status": "PENDING_CREATE", "ipsec_site_connections": []}
            )
        policy = {"encryption_algorithm": "aes-128", "auth_algorithm": "sha256", "pfs": "group14"}
        policy |= {"lifetime_units": "seconds", "lifetime_value": 3600}
        connection = {
            "id": new_id(),
            "name": "office",
            "status": "PENDING_CREATE",
            "admin_state_up": True,
            "external_ip": router.gateway.ipv4,
            "peer_address": peer.gateway.ipv4,
            "peer_id": peer.gateway.ipv4,
            "local_id": "",
            "psk": KEY,
            "local_cidrs": list(local),
            "peer_cidrs": list(remote),
            "mtu": 1500,
            "initiator": "bi-directional",
            "dpd_action": "hold",
            "dpd_interval": 30,
            "dpd_timeout": 120,
            "ikepolicy": policy | {"ike_version": "v2", "phase1_negotiation_mode": "main"} | dict(ike),
            "ipsecpolicy": policy
            | {"transform_protocol": "esp", "encapsulation_mode": "tunnel"}
            | dict(ipsec),
        }
        service["ipsec_site_connections"].append(connection | fields)
        return service["ipsec_site_connections"][-1]

    def tunnel(self, one, other, local, remote, **fields):
        """Both ends."""
        return (
            self.site_connection(one, other, local, remote, **fields),
            self.site_connection(other, one, remote, local, **fields),
        )

    def delete_connection(self, connection):
        for service in self.vpn_services:
            service["ipsec_site_connections"] = [
                c for c in service["ipsec_site_connections"] if c is not connection
            ]

    def vpn_prefixes(self, router_id):
        connections = (
            c for s in self.vpn_services if s["router_id"] == router_id for c in s["ipsec_site_connections"]
        )
        return [{"local": c["local_cidrs"], "peer": c["peer_cidrs"]} for c in connections]

    def rpc_get_vpn_services_on_host(self, host):
        here = {router.id for router in self.routers if host in router.hosts and host not in self.disabled}
        found = [s for s in self.vpn_services if s["router_id"] in here and s["ipsec_site_connections"]]
        if any("/" in c["peer_id"] for service in found for c in service["ipsec_site_connections"]):
            raise ServerError("get_vpn_services_on_host: the server raised ValueError")
        return found

    def rpc_update_status(self, status):
        self.reports.append(("update_status", status))
        known = {r["id"]: r for s in self.vpn_services for r in (s, *s["ipsec_site_connections"])}
        for report in status:
            for id_, news in {report["id"]: report, **report["ipsec_site_connections"]}.items():
                if id_ in known and (news["updated_pending_status"] or "PENDING" not in known[id_]["status"]):
                    known[id_]["status"] = news["status"]
