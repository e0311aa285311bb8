"""Write a settled cloud straight into Neutron's tables: the API would take minutes for what takes ms here."""

import collections
import datetime
import ipaddress
import itertools
import json
import random
import uuid

import sqlalchemy as sa

from lab.hosts import HOSTS

MODES = {host: mode for host, (_, mode) in HOSTS.items()}
DVR_INTERFACE = "network:router_interface_distributed"
PROJECT = "fake_project_id"


class Rows:
    """Rows are dicts, and reach the database when the `with` block ends."""

    def __init__(self, engine, tables, seed):
        self._engine, self._tables = engine, tables
        self._random = random.Random(seed)
        self.all = collections.defaultdict(list)
        self.agents = {}
        self._addresses = {}
        self._subnets = collections.defaultdict(list)
        self._numbers = itertools.count(1)
        with engine.connect() as connection:
            last = connection.scalar(sa.select(sa.func.max(tables["standardattributes"].c.id)))
        self._attribute_ids = itertools.count((last or 0) + 1)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self._engine.begin() as connection:
            connection.execute(sa.text("set foreign_key_checks = 0"))
            for name, rows in self.all.items():
                table = self._tables[name]
                shapes = collections.defaultdict(list)
                for row in rows:
                    columns = {key: value for key, value in row.items() if not key.startswith("_")}
                    shapes[tuple(columns)].append(columns)
                for same_shape in shapes.values():
                    connection.execute(table.insert(), same_shape)
            connection.execute(sa.text("set foreign_key_checks = 1"))

    def add(self, table, **row):
        columns = self._tables[table].c
        if "id" in columns:
            row.setdefault("id", str(uuid.UUID(int=self._random.getrandbits(128), version=4)))
        if "project_id" in columns:
            row.setdefault("project_id", PROJECT)
        if "standard_attr_id" in columns:
            row["standard_attr_id"] = next(self._attribute_ids)
            revision = self._random.randrange(1, 99)
            self.add(
                "standardattributes",
                id=row["standard_attr_id"],
                resource_type=table,
                revision_number=revision,
            )
        self.all[table].append(row)
        return row

    def host(self, name, mode=None, components=True, protocol=None, **fields):
        """An L3 agent and an OVS agent."""
        l3 = {"agent_mode": mode or MODES[name], **({"component_rpc_version": "1.0"} if components else {})}
        l3 |= {"protocol": protocol} if protocol else {}
        ovs = {
            "tunnel_types": ["vxlan"],
            "bridge_mappings": {"public": "br-ex"},
            "tunneling_ip": f"10.251.0.{len(self.agents) + 1}",
        }
        now = datetime.datetime.now(datetime.UTC).replace(tzinfo=None)
        common = {
            "host": name,
            "created_at": now,
            "started_at": now,
            "heartbeat_timestamp": now,
            "binary": "",
            "topic": "",
        }
        self.add("agents", agent_type="Open vSwitch agent", configurations=json.dumps(ovs), **common)
        common.update(availability_zone="nova", _mode=l3["agent_mode"], **fields)
        self.agents[name] = self.add("agents", agent_type="L3 agent", configurations=json.dumps(l3), **common)
        return self.agents[name]

    def network(self, *cidrs, external=False, scopes=None, mtu=1450):
        """`scopes` maps an IP version to an address scope."""
        network = self.add("networks", status="ACTIVE", admin_state_up=True, mtu=mtu, _pools={})
        self.segment(network)
        if external:
            self.add("externalnetworks", network_id=network["id"], is_default=False)
        for version, scope in (scopes or {}).items():
            lengths = {"default_prefixlen": 24, "min_prefixlen": 8, "max_prefixlen": 32}
            pool = self.add("subnetpools", ip_version=version, address_scope_id=scope["id"], **lengths)
            network["_pools"][version] = pool["id"]
        for cidr in cidrs:
            self.subnet(network, cidr)
        return network

    def segment(self, network):
        number = 1000 + next(self._numbers)
        return self.add(
            "networksegments", network_id=network["id"], network_type="vxlan", segmentation_id=number
        )

    def subnet(self, network, cidr, **fields):
        prefix = ipaddress.ip_network(cidr)
        subnet = self.add(
            "subnets",
            network_id=network["id"],
            cidr=str(prefix),
            ip_version=prefix.version,
            gateway_ip=str(prefix[1]),
            subnetpool_id=network["_pools"].get(prefix.version),
            **fields,
        )
        # The API allocates from the top of the subnet, `port` from the bottom.
        pool = {"first_ip": str(prefix[-100]), "last_ip": str(prefix[-2])}
        subnet["_ipam"] = self.add("ipamsubnets", neutron_subnet_id=subnet["id"])["id"]
        self.add("ipallocationpools", subnet_id=subnet["id"], **pool)
        self.add("ipamallocationpools", ipam_subnet_id=subnet["_ipam"], **pool)
        self._addresses[subnet["id"]] = map(str, prefix.hosts())
        self._subnets[network["id"]].append(subnet)
        return subnet

    def subnets(self, network, version=None):
        return [each for each in self._subnets[network["id"]] if version in (None, each["ip_version"])]

    def port(self, subnets, owner="compute:nova", host="", device="", migrating_to=None, **fields):
        mac = "fa:16:3e:" + next(self._numbers).to_bytes(3).hex(":")
        port = self.add(
            "ports",
            **{"admin_state_up": True, "status": "ACTIVE" if host else "DOWN", "name": "", **fields},
            network_id=subnets[0]["network_id"],
            mac_address=mac,
            device_id=device,
            device_owner=owner,
            _host=host,
            _migrating_to=migrating_to,
            _addresses={subnet["id"]: next(self._addresses[subnet["id"]]) for subnet in subnets},
        )
        for subnet, address in zip(subnets, port["_addresses"].values(), strict=True):
            self.add(
                "ipamallocations", ipam_subnet_id=subnet["_ipam"], ip_address=address, status="ALLOCATED"
            )
            where = {"subnet_id": subnet["id"], "network_id": port["network_id"]}
            self.add("ipallocations", port_id=port["id"], ip_address=address, **where)
        profile = json.dumps({"migrating_to": migrating_to}) if migrating_to else ""
        vif_type = "ovs" if host else "unbound"
        port["_binding"] = self.add(
            "ml2_port_bindings", port_id=port["id"], host=host, vif_type=vif_type, profile=profile
        )
        return port

    def router(self, hosts=(), distributed=True, ha=False, active=True, **fields):
        """Bound to `hosts`. With `active`, the first of them holds its ports."""
        router = self.add(
            "routers",
            **{"name": "", "admin_state_up": True, "enable_snat": True, "gw_port_id": None, **fields},
            status="ACTIVE",
            _distributed=distributed,
            _ha=ha,
            _hosts=list(hosts),
            _port_host=hosts[0] if hosts and (active or not ha) else "",
            _networks=set(),
            _subnets=set(),
        )
        vr_id = len(self.all["routers"]) % 255 + 1 if ha else 0
        attributes = {
            "distributed": distributed,
            "ha": ha,
            "ha_vr_id": vr_id,
            "availability_zone_hints": "[]",
        }
        self.add("router_extra_attributes", router_id=router["id"], **attributes)
        provider = ("dvr" if distributed else "") + ("ha" if ha else "") or "single_node"
        self.add("providerresourceassociations", resource_id=router["id"], provider_name=provider)
        ha_network = self.network("169.254.192.0/18") if ha else None
        for index, host in enumerate(hosts, 1):
            pair = {"router_id": router["id"], "l3_agent_id": self.agents[host]["id"]}
            self.add("routerl3agentbindings", binding_index=index, **pair)
            if ha:
                port = self._router_port(
                    router, self.subnets(ha_network), "network:router_ha_interface", host
                )
                state = "active" if host == router["_port_host"] else "standby"
                self.add("ha_router_agent_port_bindings", port_id=port["id"], state=state, **pair)
        return router

    def _router_port(self, router, subnets, owner, host, **fields):
        port = self.port(subnets, owner, host, router["id"], **fields)
        self.add("routerports", router_id=router["id"], port_id=port["id"], port_type=owner)
        router["_networks"].add(port["network_id"])
        return port

    def gateway(self, router, subnets):
        """Call before `interface`."""
        port = self._router_port(router, subnets, "network:router_gateway", router["_port_host"])
        router.update(gw_port_id=port["id"], _external=subnets[0])

    def interface(self, router, subnets, **fields):
        router["_subnets"].update(subnet["id"] for subnet in subnets)
        if not router["_distributed"]:
            owner = "network:ha_router_replicated_interface" if router["_ha"] else "network:router_interface"
            return self._router_port(router, subnets, owner, router["_port_host"], **fields)
        port = self._router_port(router, subnets, DVR_INTERFACE, "", **fields)
        for host in self.agents:
            binding = {"port_id": port["id"], "host": host, "router_id": router["id"]}
            self.add("ml2_distributed_port_bindings", vif_type="ovs", status="ACTIVE", **binding)
        if router["gw_port_id"]:
            self._router_port(router, subnets, "network:router_centralized_snat", router["_port_host"])
        return port

    def agent_gateway(self, host, subnets):
        agent_id = self.agents[host]["id"]
        self.add("dvr_fip_gateway_port_network", network_id=subnets[0]["network_id"], agent_id=agent_id)
        return self.port(subnets, "network:floatingip_agent_gateway", host, agent_id)

    def floating_ip(self, router, port=None):
        holder = self.port([router["_external"]], "network:floatingip")
        return self.add(
            "floatingips",
            floating_ip_address=next(iter(holder["_addresses"].values())),
            floating_network_id=holder["network_id"],
            floating_port_id=holder["id"],
            fixed_port_id=port and port["id"],
            fixed_ip_address=port and next(each for each in port["_addresses"].values() if "." in each),
            router_id=router["id"],
            status="ACTIVE",
        )
