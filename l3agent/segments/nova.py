"""The pre-filter for nova-scheduler. This is the only module that imports Nova."""

import functools
from typing import Any

import nova.conf
from nova import exception, objects, service_auth, utils
from nova.scheduler import filters, request_filter
from oslo_config import cfg
from oslo_log import log as logging

from l3agent.errors import ConfigError, L3AgentError, one_line
from l3agent.segments.model import Nic, compute_owner
from l3agent.segments.neutron_api import Neutron
from l3agent.segments.nova_apis import PlacementApi
from l3agent.segments.resolver import Resolver
from l3agent.segments.rest import ApiError, Rest

__all__ = ["RoutedNetworkFilter"]

LOG = logging.getLogger(__name__)
CONF = nova.conf.CONF

CONF.register_opt(
    cfg.IntOpt(
        "cache_seconds",
        default=60,
        min=0,
        help="How long a scheduler worker reuses a segment's aggregate and a routed network's subnets.",
    ),
    group="l3agent_segments",
)

_STOCK_FILTER = "routed_networks_filter"


class RoutedNetworkFilter(filters.BaseHostFilter):
    """Puts our pre-filter in the place of Nova's own.

    Nova has no way to configure pre-filters, but it builds each enabled host filter once as it starts.
    """

    run_filter_once_per_request = True

    def __init__(self) -> None:
        super().__init__()
        _install(_PreFilter())
        if not CONF.scheduler.query_placement_for_routed_network_aggregates:
            LOG.warning(
                "RoutedNetworkFilter does nothing until "
                "[scheduler] query_placement_for_routed_network_aggregates is true"
            )

    def host_passes(self, host_state: Any, spec_obj: Any) -> bool:
        """Placement has done the filtering."""
        return True


def _install(ours: "_PreFilter") -> None:
    pre_filters = getattr(request_filter, "ALL_REQUEST_FILTERS", None)
    stock = getattr(request_filter, _STOCK_FILTER, None)
    walker = getattr(getattr(request_filter, "process_reqspec", None), "__code__", None)
    if isinstance(pre_filters, list) and walker and "ALL_REQUEST_FILTERS" in walker.co_names:
        for position, each in enumerate(pre_filters):
            if each is stock or isinstance(each, _PreFilter):
                pre_filters[position] = ours
                return
    raise ConfigError(
        f"RoutedNetworkFilter cannot work with this Nova, which does not run {_STOCK_FILTER} from the list "
        "nova.scheduler.request_filter.ALL_REQUEST_FILTERS: upgrade l3agent, or take the filter out of "
        "[filter_scheduler] enabled_filters"
    )


class _NoSuchPort(L3AgentError):
    pass


def _for_tenant(error: L3AgentError) -> str:
    """The instance's fault is shown to its owner. The details are in the log."""
    if isinstance(error, ApiError):
        return error.summary
    return one_line(error) if isinstance(error, _NoSuchPort) else "the network's segments could not be read"


def _user_auth(context: Any) -> Any:
    """With Nova's service token, if it sends one: the user's own may expire while the request waits."""
    newer = getattr(service_auth, "get_service_user_token_auth_plugin", None)
    return (newer or service_auth.get_auth_plugin)(context)


class _PreFilter:
    def __init__(self) -> None:
        self._resolver = Resolver(CONF.l3agent_segments.cache_seconds)

    # Made on first use, so that the workers Nova forks share no connection.
    @functools.cached_property
    def _network_adapter(self) -> Any:
        return utils.get_ksa_adapter("network")

    @functools.cached_property
    def _placement_adapter(self) -> Any:
        return utils.get_ksa_adapter("placement")

    def __call__(self, context: Any, spec: Any) -> bool:
        if not CONF.scheduler.query_placement_for_routed_network_aggregates:
            return False
        try:
            decision = self._resolver.decide(
                self._nics(context, spec),
                self._neutron(context),
                PlacementApi(self._placement_adapter, global_request_id=context.global_id),
                lambda: {each.uuid: each.name for each in objects.AggregateList.get_all(context.elevated())},
            )
        except L3AgentError as error:
            LOG.error(
                "Cannot tell which segments the instance needs: %s", error, instance_uuid=spec.instance_uuid
            )
            raise exception.RequestFilterFailed(reason=_for_tenant(error)) from error
        for left_out in decision.unpublished:
            LOG.warning("Left out: %s. `l3agent segments sync` repairs that.", left_out)
        if decision.refusal:
            LOG.info("Refused: %s", decision.refusal, instance_uuid=spec.instance_uuid)
            raise exception.RequestFilterFailed(reason=decision.public_refusal)
        for aggregates in decision.member_of:
            if "requested_destination" not in spec or spec.requested_destination is None:
                spec.requested_destination = objects.Destination()
            spec.requested_destination.require_aggregates(aggregates)
        LOG.debug("Routed networks require the aggregates %s", decision.member_of)
        return True

    def _neutron(self, context: Any, as_user: bool = False) -> Neutron:
        options = {"global_request_id": context.global_id, "connect_retries": CONF.neutron.http_retries}
        if as_user and context.auth_token:
            options["auth"] = _user_auth(context)
        return Neutron(Rest("Neutron", self._network_adapter, "/v2.0", **options))

    def _nics(self, context: Any, spec: Any) -> list[Nic]:
        owner = compute_owner(spec.availability_zone if "availability_zone" in spec else None)
        requests = spec.requested_networks if "requested_networks" in spec else None
        if _is_move(spec):
            return self._nics_of_instance(context, spec, owner)
        if requests and requests.no_allocate:
            return []
        if not requests or requests.auto_allocate or requests.is_single_unspecified:
            # Which networks are shared depends on who asks.
            networks = self._neutron(context, as_user=True).default_networks(
                spec.project_id, bool(requests and requests.auto_allocate)
            )
            # With none Nova makes a tenant network or does without, and with several it refuses the boot.
            return [Nic(networks.pop(), owner)] if len(networks) == 1 else []

        port_ids = [request.port_id for request in requests if request.port_id]
        ports = {port.id: port for port in self._neutron(context).ports(id=port_ids)} if port_ids else {}
        if missing := [id for id in port_ids if id not in ports]:
            raise _NoSuchPort(f"Neutron has no port {', '.join(missing)}")
        return [
            ports[request.port_id].as_nic(owner)
            if request.port_id
            else Nic(request.network_id, owner, requested_address=str(request.address or "") or None)
            for request in requests
            if request.port_id or request.network_id
        ]

    def _nics_of_instance(self, context: Any, spec: Any, owner: str) -> list[Nic]:
        """A move's request comes from Nova's cache of ports, which can be empty or stale. Neutron knows."""
        # Any project can put the instance's id on a port of its own.
        ports = self._neutron(context).ports(device_id=spec.instance_uuid, project_id=spec.project_id)
        if "requested_networks" in spec:
            # A later pre-filter fetches each of these, and would fail on one that has been deleted.
            ids = {port.id for port in ports}
            spec.requested_networks.objects = [
                each for each in spec.requested_networks if each.port_id in ids
            ]
        return [port.as_nic(owner) for port in ports]


def _is_move(spec: Any) -> bool:
    """The conductor says which cell an existing instance may go to, if only with None. A boot never does."""
    destination = spec.requested_destination if "requested_destination" in spec else None
    return destination is not None and "cell" in destination
