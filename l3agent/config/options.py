"""Option definitions. Stock options keep their names, types and defaults."""

import socket
from collections.abc import Sequence

from oslo_config import cfg, types

_DEFAULT = [
    cfg.HostAddressOpt(
        "host",
        default=socket.gethostname(),
        sample_default="<the host name>",
        help="This host's name in Neutron. The L2 agent and Nova must use the same.",
    ),
    cfg.StrOpt(
        "agent_mode",
        default="legacy",
        choices=[
            ("legacy", "Legacy routers only."),
            ("dvr", "Distributed components, with floating IPs."),
            ("dvr_snat", "Legacy routers and both DVR components."),
            ("dvr_no_external", "Distributed components, on a host without the external network."),
        ],
        help="What this host runs.",
    ),
    cfg.BoolOpt("handle_internal_only_routers", default=True, help="Accept routers that have no gateway."),
    cfg.StrOpt(
        "ipv6_gateway",
        default="",
        help="Link-local address of the upstream router, used where the external network has no IPv6 "
        "gateway. If empty, the default route is learnt from router advertisements.",
    ),
    cfg.StrOpt("interface_driver", default="openvswitch", help="openvswitch or linuxbridge."),
    cfg.BoolOpt("ovs_use_veth", default=False, help="Plug new ports as veth pairs, not as internal ports."),
    cfg.BoolOpt("enable_metadata_proxy", default=True, help="Serve metadata to guests through the routers."),
    cfg.PortOpt("metadata_port", default=9697, min=1, help="The proxy's port in each namespace."),
    cfg.StrOpt(
        "metadata_proxy_socket", default="$state_path/metadata_proxy", help="The metadata agent's socket."
    ),
    cfg.StrOpt("metadata_proxy_user", default="", help="haproxy's user. If empty, the agent's."),
    cfg.StrOpt("metadata_proxy_group", default="", help="haproxy's group. If empty, the agent's."),
    cfg.StrOpt("radvd_user", default="", help="radvd's user. If empty, the agent's."),
    cfg.StrOpt("metadata_access_mark", default="0x1", help="The packet mark of metadata requests."),
    cfg.StrOpt("external_ingress_mark", default="0x2", help="The packet mark of what enters by the gateway."),
    cfg.BoolOpt("cleanup_on_shutdown", default=False, help="Remove all routers when the agent is stopped."),
    cfg.StrOpt("external_pids", default="$state_path/external/pids", help="Where daemons' pid files are."),
    cfg.StrOpt("ra_confs", default="$state_path/ra", help="Where radvd's configs are."),
    cfg.StrOpt("ha_confs_path", default="$state_path/ha_confs", help="Where keepalived's configs are."),
    cfg.IntOpt(
        "min_rtr_adv_interval", default=30, min=3, help="Least seconds between router advertisements."
    ),
    cfg.IntOpt(
        "max_rtr_adv_interval", default=100, min=4, help="Most seconds between router advertisements."
    ),
    cfg.StrOpt("ha_vrrp_auth_type", default="PASS", choices=["AH", "PASS"], help="VRRP authentication."),
    cfg.StrOpt("ha_vrrp_auth_password", secret=True, help="The VRRP password. If unset, there is none."),
    cfg.IntOpt("ha_vrrp_advert_int", default=2, min=1, max=255, help="Seconds between VRRP advertisements."),
    cfg.IntOpt(
        "ha_vrrp_health_check_interval",
        default=0,
        min=0,
        help="Seconds between pings to the gateway, whose loss causes a failover. 0 is off.",
    ),
    cfg.BoolOpt("ha_conntrackd_enabled", default=False, help="Replicate connections among HA members."),
    cfg.IPOpt(
        "ha_conntrackd_ipv4_mcast_addr",
        default="225.0.0.50",
        version=4,
        help="conntrackd's multicast address.",
    ),
    *(
        cfg.IntOpt(f"ha_conntrackd_{name}", default=default, min=1, help=text)
        for name, default, text in (
            ("group", 3780, "conntrackd's first port. Each router adds its VRRP id."),
            ("hashsize", 32768, "Buckets in conntrackd's cache."),
            ("hashlimit", 131072, "Most connections in conntrackd's cache."),
            ("unix_backlog", 20, "Backlog of conntrackd's control socket."),
            ("socketbuffersize", 262142, "Bytes of conntrackd's netlink buffer."),
            ("socketbuffersize_max_grown", 655355, "Bytes that this buffer may grow to."),
            ("sndsocketbuffer", 24985600, "Bytes of conntrackd's send buffer."),
            ("rcvsocketbuffer", 24985600, "Bytes of conntrackd's receive buffer."),
        )
    ),
    cfg.IntOpt(
        "rpc_response_max_timeout",
        default=600,
        min=1,
        help="The most seconds that rpc_response_timeout grows to for a call that keeps timing out.",
    ),
]

STATE_PATH = cfg.StrOpt("state_path", default="/var/lib/neutron", help="Where state files are kept.")

_AGENT = [
    cfg.FloatOpt(
        "report_interval", default=30, min=0, help="Seconds between heartbeats. 0 sends only the first."
    ),
    cfg.BoolOpt("log_agent_heartbeats", default=False, help="Have the server log each heartbeat."),
    cfg.StrOpt("availability_zone", default="nova", max_length=255, help="This host's availability zone."),
    cfg.ListOpt(
        "extensions",
        default=[],
        help="Any of port_forwarding, fip_qos, gateway_ip_qos, conntrack_helper, ndp_proxy, fwaas_v2, "
        "fwaas_v2_log and vpnaas, and third-party extensions that use only neutron-lib.",
    ),
    cfg.BoolOpt(
        "use_random_fully", default=True, help="Choose the source ports of the default SNAT at random."
    ),
    cfg.IntOpt(
        "check_child_processes_interval",
        default=60,
        min=0,
        help="0 turns check_child_processes_action=exit off. A daemon's end is noticed at once in any case.",
    ),
    cfg.StrOpt(
        "check_child_processes_action",
        default="respawn",
        choices=["respawn", "exit"],
        help="A dead daemon is started again. With exit, the agent then ends too.",
    ),
    cfg.StrOpt(
        "kill_scripts_path",
        default="/etc/neutron/kill_scripts/",
        help="Where the <daemon>-kill scripts are, for daemons that run in containers.",
    ),
    cfg.StrOpt("root_helper", default="sudo", help="The command that starts the dataplane as root."),
]

_OVS = [
    cfg.StrOpt("integration_bridge", default="br-int", help="The bridge for all ports."),
    cfg.StrOpt("ovsdb_connection", default="tcp:127.0.0.1:6640", help="Where OVSDB listens."),
    cfg.IntOpt("ovsdb_timeout", default=10, min=1, help="Seconds to wait for OVSDB."),
    cfg.StrOpt("ssl_key_file", help="The private key for an ssl: connection."),
    cfg.StrOpt("ssl_cert_file", help="The certificate for an ssl: connection."),
    cfg.StrOpt("ssl_ca_cert_file", help="The CA's certificate for an ssl: connection."),
    cfg.StrOpt(
        "datapath_type", default="system", choices=["system", "netdev"], help="The bridge's datapath."
    ),
]

_RATE_LIMITING = [
    cfg.BoolOpt("rate_limit_enabled", default=False, help="Limit each guest's metadata requests."),
    cfg.ListOpt("ip_versions", default=["4"], help="The one family to limit: 4 or 6. Anything else is off."),
    cfg.IntOpt("base_window_duration", default=10, help="Seconds of the base window."),
    cfg.IntOpt("base_query_rate_limit", default=10, help="Most requests in the base window."),
    cfg.IntOpt("burst_window_duration", default=10, help="Seconds of the burst window."),
    cfg.IntOpt("burst_query_rate_limit", default=10, help="Most requests in the burst window."),
]

_HAPROXY = [
    cfg.IntOpt(
        f"timeout_{name}",
        default=default,
        min=1,
        help="haproxy's timeout of this name, in seconds.",
    )
    for name, default in (
        ("connect", 30),
        ("http_request", 30),
        ("http_keep_alive", 30),
        ("client", 32),
        ("server", 32),
    )
]

_FWAAS = [
    cfg.BoolOpt(
        "enabled", default=True, help="If this is set to false, the extension fwaas_v2 does nothing."
    ),
    cfg.StrOpt("driver", default="", help="iptables_v2, whose work we do. Any other is refused."),
]

_NETWORK_LOG = [
    cfg.IntOpt(
        "rate_limit",
        default=100,
        help="Most packets a second that each firewall rule logs, and connections that each router "
        "does. At least 100.",
    ),
    cfg.IntOpt("burst_limit", default=25, help="Most of those at once. At least 25."),
    cfg.StrOpt("local_output_log_base", help="The file for both logs. If unset, the journal or syslog."),
]

_VPN_DRIVER = cfg.MultiStrOpt(
    "vpn_device_driver",
    default=["neutron_vpnaas.services.vpn.device_drivers.libreswan_ipsec.LibreSwanDriver"],
    help="What the stock agent ran. Unless it ends in StrongSwanDriver, see [l3agent] vpn_replace_libreswan.",
)
_IPSEC_DIRECTORY = cfg.StrOpt(
    "config_base_dir", default="$state_path/ipsec", help="Where strongSwan's files are."
)
_STRONGSWAN_AREA = cfg.StrOpt(
    "default_config_area",
    default="/etc/strongswan.d",
    help="The settings that each router's strongSwan gets. On the RHEL family the default stands for "
    "/etc/strongswan/strongswan.d.",
)

_OURS = [
    cfg.StrOpt(
        "backend",
        choices=[("threading", "Needs oslo.service 4.2."), ("eventlet", "Green threads.")],
        help="What the service runs on. If unset, threading, or eventlet where oslo.service has no other.",
    ),
    cfg.FloatOpt(
        "drift_check_interval",
        min=0.1,
        help="Most seconds between full checks of a namespace. They find what makes no event, such "
        "as a changed sysctl. If unset: 300, or as many as the host has namespaces if that is more.",
    ),
    cfg.FloatOpt(
        "resync_interval",
        default=600,
        min=0,
        help="Mean seconds between fetches of all routers, which heal missed notifications. 0 is off.",
    ),
    cfg.IntOpt("sync_batch_size", default=64, min=1, help="Most routers in one call to the server."),
    cfg.IntOpt(
        "max_forwarded_ports",
        default=8192,
        min=1,
        help="How much port forwarding one router may have. A single port counts as 1, a range as 16, and a "
        "range that leads to other port numbers as its length, but at most 6,404. What does not fit is left "
        "out.",
    ),
    cfg.IntOpt(
        "max_connections_per_address",
        default=0,
        min=0,
        max=1_000_000,
        help="Most connections that one fixed address may have opened through a router. 0 is no limit.",
    ),
    cfg.IntOpt(
        "max_new_connections_per_second",
        default=0,
        min=0,
        max=1_000_000,
        help="Most connections that one fixed address may open in a second. 0 is no limit.",
    ),
    cfg.BoolOpt(
        "traffic_counters", default=False, help="Count the bytes and packets of each floating IP and gateway."
    ),
    cfg.BoolOpt(
        "traffic_metrics",
        default=False,
        help="Count them, and serve four series for each address at /metrics.",
    ),
    cfg.ListOpt(
        "trusted_external_sources",
        default=[],
        help="IPv4 prefixes from which the external network may route to the private addresses behind every "
        "SNAT router. Leave out the range of gateway addresses and floating IPs, as tenants send from those.",
    ),
    cfg.StrOpt(
        "firewall_verdicts",
        default="full",
        choices=[
            ("stock", "DVR routers are not filtered, and between two filtered ports one allow is enough."),
            ("full", "Every router is filtered, and between two filtered ports both must allow."),
        ],
        help="How far fwaas_v2 goes. Give all hosts the same value.",
    ),
    cfg.BoolOpt(
        "vpn_replace_libreswan",
        default=False,
        help="Run the tunnels on strongSwan though the config names libreswan. Each is negotiated anew once.",
    ),
    cfg.FloatOpt(
        "agent_gateway_port_grace",
        default=600,
        min=0,
        help="Seconds after which an unused fg- port is given back. Without the server plugin, only once the "
        "routers that used it have no gateway.",
    ),
    cfg.Opt(
        "ha_vrrp_fast_advert_int",
        type=types.Float(min=0.01, max=0.99),
        help="Seconds between VRRP advertisements, below 1. It selects VRRP version 3, without "
        "authentication: every member of a group must have it, so none can be a stock agent.",
    ),
    cfg.FloatOpt(
        "stuck_after",
        default=120,
        min=0.1,
        help="Seconds that one batch of routers may take to program before the live probe fails.",
    ),
    cfg.PortOpt(
        "metrics_port", min=1, help="The port for /metrics, /live and /ready. If unset, they are off."
    ),
    cfg.IPOpt("metrics_address", default="127.0.0.1", help="The address that they listen on."),
    cfg.StrOpt(
        "keeper_path",
        help="The directory that is shared with `l3agent keeper`, which then runs the daemons. Their files "
        "default to it, in place of state_path. If unset, the agent runs them itself.",
    ),
    cfg.IntOpt("metadata_shards", default=8, min=1, max=256, help="How many haproxies share the routers."),
    cfg.IPOpt(
        "metadata_ipv4_address", default="169.254.169.254", version=4, help="Where guests ask for metadata."
    ),
    cfg.IPOpt("metadata_ipv6_address", default="fe80::a9fe:a9fe", version=6, help="The same for IPv6."),
]

GROUPS: dict[str, Sequence[cfg.Opt]] = {
    "DEFAULT": _DEFAULT,
    "agent": _AGENT,
    "ovs": _OVS,
    "metadata_rate_limiting": _RATE_LIMITING,
    "metadata_haproxy": _HAPROXY,
    "fwaas": _FWAAS,
    "network_log": _NETWORK_LOG,
    "vpnagent": [_VPN_DRIVER],
    "ipsec": [_IPSEC_DIRECTORY],
    "strongswan": [_STRONGSWAN_AREA],
    "l3agent": _OURS,
}


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    """For oslo-config-generator and oslo-config-validator."""
    return [(name, [STATE_PATH, *opts] if name == "DEFAULT" else list(opts)) for name, opts in GROUPS.items()]
