"""The options that describe the host. Stock options keep their names, types and defaults.

The others are declared in `settings`, and in the features.
"""

import socket
from collections.abc import Sequence

from oslo_config import cfg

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
    cfg.BoolOpt("enable_metadata_proxy", default=True, help="Serve metadata to guests through the routers."),
    cfg.PortOpt("metadata_port", default=9697, min=1, help="The proxy's port in each namespace."),
    cfg.StrOpt("metadata_access_mark", default="0x1", help="The packet mark of metadata requests."),
    cfg.StrOpt("external_ingress_mark", default="0x2", help="The packet mark of what enters by the gateway."),
    cfg.IntOpt(
        "rpc_response_max_timeout",
        default=600,
        min=1,
        help="The most seconds that rpc_response_timeout grows to for a call that keeps timing out.",
    ),
]

STATE_HELP = "Where state files are kept."
STATE_PATH = cfg.StrOpt("state_path", default="/var/lib/neutron", help=STATE_HELP)

_AGENT = [
    cfg.ListOpt(
        "extensions",
        default=[],
        help="The features to turn on, by the stock agent's names, and third-party extensions that use only "
        "neutron-lib.",
    ),
    cfg.BoolOpt(
        "use_random_fully", default=True, help="Choose the source ports of the default SNAT at random."
    ),
    cfg.StrOpt(
        "root_helper", default="sudo", help="The command that starts the agent's one privileged process."
    ),
]


_OURS = [
    cfg.StrOpt(
        "backend",
        choices=[("threading", "Needs oslo.service 4.2."), ("eventlet", "Green threads.")],
        help="What the service runs on. If unset, threading, or eventlet where oslo.service has no other.",
    ),
    cfg.ListOpt(
        "trusted_external_sources",
        default=[],
        help="IPv4 prefixes from which the external network may route to the private addresses behind every "
        "SNAT router. Leave out the range of gateway addresses and floating IPs, as tenants send from those.",
    ),
    cfg.ListOpt(
        "announced_networks",
        default=[],
        help="External networks whose addresses are announced by BGP, each as NETWORK_ID:DEVICE. The agent "
        "keeps a route through that device of the host for each prefix that it serves, and FRR or BIRD "
        "announces those routes.",
    ),
    cfg.IPOpt(
        "metadata_ipv4_address", default="169.254.169.254", version=4, help="Where guests ask for metadata."
    ),
    cfg.IPOpt(
        "metadata_ipv6_address",
        default="fe80::a9fe:a9fe",
        version=6,
        help="Where guests ask for metadata over IPv6.",
    ),
]

GROUPS: dict[str, Sequence[cfg.Opt]] = {"DEFAULT": _DEFAULT, "agent": _AGENT, "l3agent": _OURS}
