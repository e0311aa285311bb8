"""All that the agent knows of a feature. docs/design/features.md shows how to add one."""

from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import msgspec
from oslo_config.cfg import ConfigOpts

from l3agent.config.settings import Settings
from l3agent.errors import L3AgentError
from l3agent.loop import Loop
from l3agent.model.components import ComponentType, NamespaceId
from l3agent.model.host import HostSettings
from l3agent.model.router import FloatingIP, Router, RouterInfo
from l3agent.model.values import IP, Tagged, Value
from l3agent.routers.component import RouterComponent
from l3agent.rpc.plugin_api import BatchCalls, PluginApi
from l3agent.rpc.saved import SnapshotPart
from l3agent.rpc.transport import Topic
from l3agent.state.boundary import Crossing, Explanation
from l3agent.state.dataplane import Dataplane
from l3agent.state.diagnostics import Finding, KernelNeed, RuleHit
from l3agent.state.namespace import Job, Namespace, Outcome
from l3agent.state.usage import Count

Data = TypeVar("Data")


class ServiceRow(Value, frozen=True):
    """One of a feature's resources, as `status` and `show` list it."""

    # The type of resource, in Neutron's words.
    kind: str
    id: str
    name: str
    status: str
    detail: str
    # Why it does not work: a word for programs, and a sentence for people.
    cause: str | None = None
    reason: str | None = None
    # Its cause is no trouble, and passes by itself.
    is_passing: bool = False

    def as_json(self) -> dict[str, Any]:
        row = msgspec.structs.asdict(self)
        del row["is_passing"]
        return row | {"condition": self.reason}


class PartialAnswer(Exception):
    """Raised by a `fetch` that has failed, and yet knows better than the last answer. It is tried again."""

    def __init__(self, data: object, error: L3AgentError) -> None:
        self.data, self.error = data, error


class Limit(Value, frozen=True):
    # None for each fixed address on its own.
    address: str | None
    direction: str
    value: int
    unit: str


class DropReport(NamedTuple):
    """How `trace` and `check` tell that a feature's table has dropped a packet."""

    # The trace's `dropped_by`. That is the table's name, unless a `Decision` gives another.
    table: str
    check: str
    # With {what} for the packet, and {reason} for the rule.
    text: str
    remedy: str
    # The tenant may have meant it, so `check` only warns, and traces again without the table.
    is_tenants_choice: bool = False


class Decision(NamedTuple):
    """What a tenant's rule does with a traced packet, in the tenant's words."""

    text: str
    # For the JSON.
    fields: dict[str, Any]
    # The name of the `DropReport`, if it drops the packet.
    dropped_by: str | None = None


class Series(NamedTuple):
    """One metric, with a value for each set of labels."""

    name: str
    text: str
    labels: Sequence[str]
    values: Mapping[Any, float]
    is_counter: bool = False


class Sample(NamedTuple):
    """What one router's namespace had when the metrics last looked."""

    name: NamespaceId
    project_id: str
    counters: Mapping[str, Count]


class Context(NamedTuple):
    """What the running agent lends a feature."""

    loop: Loop
    api: PluginApi
    # Text by router id, which outlasts a reboot.
    records: MutableMapping[str, str]
    # The server's last answer for a namespace. Only the loop may call it.
    info_of: Callable[[NamespaceId], RouterInfo | None]


class Feature(Generic[Data]):
    """The base of a feature's service half. Its methods run on any thread unless they say otherwise.

    `Data` is a frozen value: what the feature fetches for one component. None stands for it while no fetch
    has succeeded, and then the feature leaves what it has on the host as it is.
    """

    name: ClassVar[str]
    # Any of these in `[agent] extensions` turns it on.
    extensions: ClassVar[tuple[str, ...]] = ()
    # The stock agent's packages and extensions whose work it does. Those cannot be loaded beside it.
    replaces: ClassVar[tuple[str, ...]] = ()
    settings_classes: ClassVar[tuple[type[Settings], ...]] = ()
    # The first of those, read from the config. A feature annotates it with its class.
    settings: Any
    # Its privileged half, as `module:class`. The service never imports that.
    driver: ClassVar[str | None] = None
    topics: Sequence[Topic] = ()
    # Further keys of a router in the server's replies, with their types. They end up in
    # `Router.feature_fields`.
    router_fields: ClassVar[Mapping[str, Any]] = {}
    snapshot: ClassVar[SnapshotPart | None] = None
    drop_reports: ClassVar[tuple[DropReport, ...]] = ()
    # What it adds to the `configurations` of the agent's heartbeat.
    reported: Mapping[str, object] = {}
    # The type of `Data`, which is then saved for a restart during an outage.
    saved_as: ClassVar[Any] = None
    # The seconds between calls of `poll` with a stock server. With the plugin it is called once per resync.
    poll_interval: ClassVar[float | None] = None
    # What is reported once for a resource that has left `statuses_on_server`.
    status_when_gone: ClassVar[Hashable] = None

    def __init__(self, host: HostSettings, conf: ConfigOpts) -> None:
        """This must change nothing: the commands make features too, also those that are off."""
        self.host, self.conf = host, conf
        self.settings = self.settings_classes[0](conf) if self.settings_classes else None

    def is_on(self) -> bool:
        return not set(self.extensions).isdisjoint(self.host.extensions)

    def validate(self) -> None:
        """Raise ConfigError if the config asks for what it cannot do. It is called also while it is off."""

    def start(self, context: Context) -> None:
        """The running agent calls this first."""

    def found(self, namespaces: Sequence[NamespaceId]) -> None:
        """On the loop: the namespaces that were in service when the agent started."""

    def heard(self, message: Tagged) -> None:
        """On the loop: a message from any feature's driver."""

    def reconciled(self, job: Job, outcome: Outcome, *, is_check: bool) -> None:
        """On the loop: a pass has ended. In a check, the same job had been carried out before."""

    def stop(self) -> None:
        """On the loop: the agent is stopping. It waits while the feature `is_busy`."""

    def is_busy(self) -> bool:
        return False

    def synced(self) -> None:
        """On a worker: every router of the host has been fetched once."""

    def forget(self, name: NamespaceId) -> None:
        """On any thread: the namespace is being removed, or is not to be on this host."""

    def fetch(
        self, calls: BatchCalls, router: Router, component: ComponentType, current: Data | None
    ) -> Data | None:
        """Ask the server for one component's data, on a worker. None keeps the last.

        `current` is the last answer, if no message on the topics has outdated it.
        """
        return None

    def revise(self, router: Router, data: Data, content: Any) -> Data:
        """Take in the content of a `Cast`."""
        raise NotImplementedError

    def without_secrets(self, data: Data) -> Data:
        return data

    def refers_to(self, router: Router, data: Data | None) -> Iterable[str]:
        """The ids, beside the router's and its networks', whose messages have the router fetched again."""
        return ()

    def size(self, data: Data) -> int:
        """About how many rules or set elements it makes. A large router gives way to small ones."""
        return 0

    def extend(self, wanted: Namespace, component: RouterComponent, data: Data | None) -> Namespace:
        """Add to a component's wanted state. Whatever Neutron accepts either works, or is left out there."""
        return wanted

    def extend_fip_namespace(self, wanted: Namespace) -> Namespace:
        """Add to the part of a `fip-` namespace that all its routers share."""
        return wanted

    def floating_ips(self, component: RouterComponent) -> Iterable[FloatingIP]:
        """Further floating IPs whose status the component reports."""
        return ()

    def statuses(self, data: Data, outcome: Outcome) -> Mapping[str, Any]:
        """The status of each of its resources after a pass, by id. Changes go to `report`."""
        return {}

    def statuses_on_server(self, data: Data) -> Mapping[str, Any]:
        """The statuses as they were fetched. One that the server has changed by itself is reported again."""
        return {}

    def report(self, api: PluginApi, router_id: str, statuses: dict[str, Any]) -> None:
        raise NotImplementedError

    def poll(self, api: PluginApi) -> Any:
        """Ask the server for what it changes without a message. `is_outdated` gets the answer."""

    def is_outdated(self, router: Router, data: Data, answer: Any) -> bool:
        """Whether the router must be fetched again, given an answer of `poll`."""
        return False

    def describe(self, data: Data, outcome: Outcome) -> Iterable[ServiceRow]:
        """The rows of its resources, for `status`, `show` and the metrics."""
        return ()

    def add_details(self, dataplane: Dataplane, rows: Mapping[NamespaceId, list[dict[str, Any]]]) -> None:
        """Add to its own among these rows what only its driver knows, for `status` and `show`."""

    def show(
        self, wanted: Namespace, component: RouterComponent, data: Data | None, counters: Mapping[str, Count]
    ) -> Mapping[str, Any]:
        """The keys that it adds to a component in `show`. Features can share a list, such as `limits`."""
        return {}

    def metrics(self, rows: Sequence[tuple[str, ServiceRow]], samples: Sequence[Sample]) -> Iterable[Series]:
        """The feature's metrics, also while it is off. `rows` has all features', with router ids."""
        return ()

    def check(
        self, wanted: Namespace, rows: Sequence[Mapping[str, Any]], peer: IP | None
    ) -> Iterable[Finding]:
        """For `check`: how its resources in one namespace fare. `peer` is an outside address that matters."""
        return ()

    def explain(
        self, wanted: Namespace, router: Router, data: Data | None, hit: RuleHit, *, ends_it: bool
    ) -> Decision | None:
        """For `trace`: what a `counted` rule of its table stands for. `ends_it` if only the drop follows."""
        return None

    def encrypts(self, wanted: Namespace, one: IP, other: IP) -> tuple[str, str] | None:
        """If it takes the traffic between two addresses past NAT: the resource that does, and how."""
        return None

    def route_to(self, name: NamespaceId, address: IP) -> str | None:
        """For `where`: the prefix by which this host announces an address of that namespace."""
        return None

    def kernel_needs(self) -> Iterable[KernelNeed]:
        """For `doctor`, which tries each."""
        return ()

    def doctor(self, server: PluginApi | None) -> Iterable[Finding]:
        """For `doctor`, also while it is off. It is called once without the server, and then with it."""
        return ()

    def advice(self, router: Router, data: Data) -> Iterable[str]:
        """What `plan` is to tell an operator who thinks of a takeover."""
        return ()

    def refusal(
        self, wanted: Namespace, router: Router, data: Data, crossing: Crossing
    ) -> Explanation | None:
        """For `plan`: why its rules would drop a connection that is open now, if they would."""
        return None
