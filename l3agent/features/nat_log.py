"""`snat_log`: a line for the start and the end of each translated connection."""

from msgspec.structs import replace

from l3agent.config import services
from l3agent.features.feature import Feature
from l3agent.routers.component import RouterComponent
from l3agent.state.namespace import Namespace
from l3agent.state.nat_log import LogQuota

_SYSCTLS = (
    # By default, a connection that begins while no agent listens never tells of its end.
    ("net/netfilter/nf_conntrack_events", 1),
    # So that the line for the end has the start too.
    ("net/netfilter/nf_conntrack_timestamp", 1),
)
_LINES_PER_CONNECTION = 2
# The kernel may end a minute's expired connections at once.
_SWEEP_SECONDS = 60


class NatLogFeature(Feature[None]):
    name = "nat_log"
    extensions = (services.NAT_LOG,)

    def extend(self, wanted: Namespace, component: RouterComponent, data: None) -> Namespace:
        if not wanted.nat.external_devices:
            return wanted
        rate = _LINES_PER_CONNECTION * self.host.log_rate
        quota = LogQuota(
            rate, _LINES_PER_CONNECTION * self.host.log_burst + _SWEEP_SECONDS * self.host.log_rate
        )
        return replace(wanted, sysctls=(*wanted.sysctls, *_SYSCTLS), nat_log=quota)
