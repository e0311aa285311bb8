"""The configuration of the lab's Neutron server and agents."""

from collections.abc import Mapping
from pathlib import Path

Config = Mapping[str, Mapping[str, object]]

CONTROL_ADDRESS = "10.250.0.1"
TRANSPORT_URL = f"rabbit://guest:guest@{CONTROL_ADDRESS}:5672/"
DATABASE_URL = "mysql+pymysql://neutron:neutron@127.0.0.1/neutron"
API_PORT = 9696
API_URL = f"http://127.0.0.1:{API_PORT}"

# With this L3 plugin, the whole lab is ML2/OVN.
OVN_PLUGIN = "ovn-router"
# Where the driver looks for them by default.
OVN_NORTHBOUND_PORT, OVN_SOUTHBOUND_PORT = 6641, 6642

# Documentation addresses, so that no packet is ever meant for a real metadata service.
METADATA_IPV4 = "192.0.2.254"
METADATA_IPV6 = "2001:db8:ffff::254"

OTHER_PLUGINS = "port_forwarding,qos,segments,conntrack_helper,ndp_proxy,network_ip_availability"


def write(path: Path, *layers: Config | None) -> Path:
    """Write an INI file. Later layers override earlier ones. A list repeats its key."""
    merged: dict[str, dict[str, object]] = {}
    for layer in layers:
        for section, options in (layer or {}).items():
            merged.setdefault(section, {}).update(options)
    with path.open("w") as file:
        for section, options in merged.items():
            file.write(f"[{section}]\n")
            for key, value in options.items():
                file.writelines(
                    f"{key} = {each}\n" for each in (value if isinstance(value, list) else [value])
                )
    return path


def server(venv: Path, plugin: str) -> Config:
    return {
        "DEFAULT": {
            "core_plugin": "ml2",
            "service_plugins": f"{plugin},{OTHER_PLUGINS}",
            "auth_strategy": "noauth",
            "transport_url": TRANSPORT_URL,
            "api_paste_config": venv / "etc/neutron/api-paste.ini",
            "state_path": "/var/lib/neutron",
            "notify_nova_on_port_status_changes": False,
            "notify_nova_on_port_data_changes": False,
            "dhcp_agent_notification": False,
            "api_workers": 1,
            "rpc_workers": 1,
            "rpc_state_report_workers": 0,
            # Of the default 64 for each topic, even the idle ones fight for the interpreter's lock.
            "executor_thread_pool_size": 4,
            "agent_down_time": 600,
            "max_l3_agents_per_router": 2,
        },
        "database": {"connection": DATABASE_URL},
        "oslo_concurrency": {"lock_path": "/run/lock"},
        "oslo_messaging_notifications": {"driver": "noop"},
        "quotas": {"quota_driver": "neutron.db.quota.driver_null.DbQuotaDriverNull"},
        "ml2": {
            "type_drivers": "flat,vlan,vxlan",
            "tenant_network_types": "vxlan",
            "mechanism_drivers": "openvswitch,l2population",
            "extension_drivers": "port_security,qos",
        },
        "ml2_type_flat": {"flat_networks": "*"},
        "ml2_type_vlan": {"network_vlan_ranges": "public"},
        "ml2_type_vxlan": {"vni_ranges": "1:10000"},
    }


# What a server with ML2/OVN has otherwise.
OVN_SERVER: Config = {
    "DEFAULT": {"service_plugins": f"{OVN_PLUGIN},port_forwarding,qos,segments", "rpc_workers": 0},
    "ml2": {
        "type_drivers": "flat,vlan,geneve",
        "tenant_network_types": "geneve",
        "mechanism_drivers": "ovn",
        # OVN drops all that a port with port security sends, unless a security group allows it.
        "extension_drivers": "qos",
    },
    "ml2_type_geneve": {"vni_ranges": "1:10000", "max_header_size": 38},
    "securitygroup": {"enable_security_group": False},
}


def host(name: str, tunnel_address: str) -> Config:
    """What the OVS agent and the L3 agent of a host share."""
    return {
        "DEFAULT": {
            "host": name,
            "transport_url": TRANSPORT_URL,
            "state_path": "/var/lib/neutron",
        },
        "oslo_concurrency": {"lock_path": "/run/lock"},
        "agent": {
            "root_helper": "env",
            "report_interval": 120,
            "tunnel_types": "vxlan",
            "l2_population": True,
            "arp_responder": True,
            "enable_distributed_routing": True,
        },
        "ovs": {
            "datapath_type": "netdev",
            "local_ip": tunnel_address,
            "bridge_mappings": "public:br-ex",
            # A starved CPU must not look like a dead switch.
            "ovsdb_timeout": 60,
            "of_inactivity_probe": 120,
        },
        "securitygroup": {"firewall_driver": "noop", "enable_security_group": False},
    }


# A server that is short of CPU only gets slower when calls are repeated. The L3 agents keep the default.
OVS_AGENT: Config = {"DEFAULT": {"rpc_response_timeout": 300}}


def l3_agent(mode: str) -> Config:
    """For the stock agent and l3agent alike."""
    extensions = "port_forwarding,fip_qos,gateway_ip_qos,ndp_proxy"
    if mode in ("legacy", "dvr_snat"):
        extensions += ",conntrack_helper"
    # With the default of one thread per CPU the stock agent is several times slower.
    pool = {"thread_pool_size": 64}
    return {
        "DEFAULT": {"agent_mode": mode, "interface_driver": "openvswitch", "periodic_fuzzy_delay": 0},
        "agent": {"extensions": extensions},
        "privsep": pool,
        "privsep_link": pool,
        "privsep_namespace": pool,
        "l3agent": {"metadata_ipv4_address": METADATA_IPV4, "metadata_ipv6_address": METADATA_IPV6},
    }
