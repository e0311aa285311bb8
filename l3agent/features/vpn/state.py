"""The VPN's options, what strongSwan is to do in a namespace in its own words, and how each tunnel fares."""

from typing import Annotated, Literal

from msgspec import Meta
from oslo_config import cfg

from l3agent.config.settings import Settings, absolute_path, daemons_path, option
from l3agent.model import agent_modes
from l3agent.model.components import NamespaceId
from l3agent.model.values import IP, Cidr, FeatureValue, Label, Secret, Uuid, Value
from l3agent.state.dataplane import Question
from l3agent.state.namespace import Namespace

# The feature table that keeps a VPN's traffic from leaving in the clear.
GUARD_TABLE = "vpn"
# What strongSwan decrypts in userspace arrives on this device, in place of the gateway's.
USERSPACE_DEVICE = "ipsec0"

# A packet with this mark is for no tunnel.
VPN_BYPASS_MARK = 0xBEEF
MAX_VPN_PREFIX_PAIRS = 1_000

Seconds = Annotated[int, Meta(ge=0, lt=2**31)]
Cause = Literal[
    "authentication",
    "proposal",
    "prefixes",
    "aggressive_mode",
    "kernel",
    "no_answer",
    "negotiating",
    "waiting",
]


class VpnSettings(Settings):
    confs_path: str = option(
        "ipsec", "$state_path/ipsec", "Where strongSwan's files are.", daemons_path, name="config_base_dir"
    )
    default_config_area: str = option(
        "strongswan",
        "/etc/strongswan.d",
        "The settings that each router's strongSwan gets. On the RHEL family the default stands for "
        "/etc/strongswan/strongswan.d.",
        absolute_path,
    )
    device_drivers: list[str] = option(
        "vpnagent",
        ["neutron_vpnaas.services.vpn.device_drivers.libreswan_ipsec.LibreSwanDriver"],
        "What the stock agent ran. Unless it ends in StrongSwanDriver, see [l3agent] vpn_replace_libreswan.",
        name="vpn_device_driver",
        kind=cfg.MultiStrOpt,
    )
    replace_libreswan: bool = option(
        "l3agent",
        False,
        "Run the tunnels on strongSwan though the config names libreswan. Each is negotiated anew once.",
        name="vpn_replace_libreswan",
    )

    without_effect = {  # noqa: RUF012
        ("strongswan", f"{name}_template"): (None, "tunnels are loaded through VICI; see default_config_area")
        for name in ("ipsec_config", "strongswan_config", "ipsec_secret")
    }

    @property
    def is_in_use(self) -> bool:
        return "vpnaas" in self.conf.agent.extensions and agent_modes.takes_scheduled(self.conf.agent_mode)

    @property
    def names_libreswan(self) -> bool:
        """Whether the stock agent ran that, and would again."""
        return any(name.endswith(("LibreSwanDriver", "OpenSwanDriver")) for name in self.device_drivers)


class Proposal(Value, frozen=True):
    """The only algorithms that an SA may have."""

    text: Annotated[str, Meta(pattern=r"^[a-z0-9]+(-[a-z0-9]+)*\Z")]
    # As charon lists them. A cipher has its key's size after a dash.
    algorithms: tuple[str, ...]
    group: str


class Ike(Value, frozen=True):
    """Tunnels in which all of this is equal share one IKE SA."""

    version: Literal[1, 2]
    local_address: IP
    peer_address: IP
    local_id: Label
    peer_id: Label
    # None in what comes from a snapshot or a saved router. Such a tunnel is planned, and never loaded.
    key: Secret | None
    proposal: Proposal
    lifetime: Seconds
    aggressive: bool
    # Both are 0 if dead peer detection is off.
    dpd_interval: Seconds
    dpd_timeout: Seconds


class Tunnel(Value, frozen=True):
    """One IPsec site connection."""

    id: Uuid
    ike: Ike
    protocol: Literal["esp", "ah"]
    proposal: Proposal
    lifetime: Seconds
    local_prefixes: tuple[Cidr, ...]
    peer_prefixes: tuple[Cidr, ...]
    initiates: bool
    dpd_action: Literal["clear", "trap", "restart"]

    @property
    def pairs(self) -> list[tuple[Cidr, Cidr]]:
        return [(a, b) for a in self.local_prefixes for b in self.peer_prefixes if a.version == b.version]

    @property
    def needed_algorithms(self) -> set[str]:
        """What charon itself must implement. The kernel does the rest."""
        return {name.partition("-")[0] for name in self.ike.proposal.algorithms} | {self.proposal.group}

    def joins(self, one: IP, other: IP) -> bool:
        return any(
            any(prefix.holds(local) for prefix in self.local_prefixes)
            and any(prefix.holds(peer) for prefix in self.peer_prefixes)
            for local, peer in ((one, other), (other, one))
        )


class Bypass(Value, frozen=True):
    """Traffic that the tunnels' policies would match, and that is not for them."""

    local: tuple[Cidr, ...]
    remote: tuple[Cidr, ...]
    # It is only for the packets that have VPN_BYPASS_MARK.
    is_marked: bool = False


class TunnelState(Value, frozen=True):
    """A tunnel that is loaded. It is up if every pair of its prefixes has an SA."""

    # Both are None while it is up.
    cause: Cause | None = None
    reason: str | None = None


class TunnelUsage(Value, frozen=True):
    """The age of a tunnel's oldest SA, and what its present SAs have carried."""

    sa_age_seconds: int
    bytes_in: int
    bytes_out: int


class Tunnels(FeatureValue, frozen=True):
    """What a namespace wants of strongSwan. One without this state wants no tunnel."""

    # None: unknown, so strongSwan is left as it is.
    each: tuple[Tunnel, ...] | None
    bypasses: tuple[Bypass, ...] = ()


class PrefixesUnknown(FeatureValue, frozen=True):
    """A namespace of the stock agent's that has a VPN is left alone meanwhile, with the rules that it has."""


class TunnelStates(FeatureValue, frozen=True):
    """The state of each loaded tunnel, by id. Without this report, it is unknown how they fare."""

    by_id: dict[str, TunnelState]


class UsageOfTunnels(Question[dict[str, TunnelUsage]], frozen=True):
    """The answer is by connection id. A charon that does not answer is left out."""

    answer_type = dict[str, TunnelUsage]

    names: list[NamespaceId]


def tunnels_of(wanted: Namespace) -> tuple[Tunnel, ...] | None:
    state = wanted.state(Tunnels)
    return state.each if state else ()
