"""All that the agent knows of a feature. docs/architecture.md shows how to add one."""

from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping
from typing import Any, ClassVar, Generic, TypeVar

from l3agent.errors import L3AgentError
from l3agent.model.components import ComponentType
from l3agent.model.host import HostSettings
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.router import FloatingIP, Router
from l3agent.model.router_info import RouterInfo
from l3agent.model.values import Value
from l3agent.routers.component import RouterComponent
from l3agent.rpc.batch_calls import BatchCalls
from l3agent.rpc.plugin_api import PluginApi
from l3agent.rpc.topics import Topic
from l3agent.state.boundary import Crossing, Explanation
from l3agent.state.dataplane import LoggedPacket
from l3agent.state.namespace import Namespace
from l3agent.state.outcome import Outcome

Data = TypeVar("Data")


class ServiceRow(Value, frozen=True):
    # Such as "firewall group".
    kind: str
    id: str
    name: str
    status: str
    detail: str
    # Why it does not work: a word for programs, and a sentence for people.
    cause: str | None = None
    reason: str | None = None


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


class Feature(Generic[Data]):
    """An extension of the agent. Its methods run on any thread, so what state it has needs a lock.

    Only `fetch`, `report`, `poll` and the three methods that keep its own records may do I/O.

    `Data` is a frozen value: what the feature fetches for one component. None stands for it while no fetch
    has succeeded, and then the feature leaves what it has on the host as it is.
    """

    name: ClassVar[str]
    # Any of these in `[agent] extensions` turns it on.
    extensions: ClassVar[tuple[str, ...]] = ()
    topics: ClassVar[tuple[Topic, ...]] = ()
    # What it adds to the `configurations` of the agent's heartbeat.
    reported: ClassVar[Mapping[str, object]] = {}
    # The type of `Data`, which is then saved for a restart during an outage.
    saved_as: ClassVar[Any] = None
    # The seconds between calls of `poll` with a stock server. With the plugin it is called once per resync.
    poll_interval: ClassVar[float | None] = None
    # What is reported once for a resource that has left `statuses_on_server`.
    status_when_gone: ClassVar[Hashable] = None

    def __init__(self, host: HostSettings) -> None:
        self.host = host

    @classmethod
    def is_on(cls, host: HostSettings) -> bool:
        return not set(cls.extensions).isdisjoint(host.extensions)

    def listens_to(self) -> Iterable[Topic]:
        return self.topics

    def start(self, records: MutableMapping[str, str], wall_time: Callable[[], float]) -> None:
        """The running agent calls this first. `records` outlast a reboot, by router id."""

    def synced(self) -> None:
        """Every router of the host has been fetched once."""

    def forget(self, name: NamespaceId) -> None:
        """The namespace is being removed."""

    def fetch(
        self, calls: BatchCalls, router: Router, component: ComponentType, current: Data | None
    ) -> Data | None:
        """`current` is the last answer, if no message on the topics has outdated it. None keeps the last."""
        return None

    def revise(self, router: Router, data: Data, content: Any) -> Data:
        """Take in the content of an `Announcement`."""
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
        raise NotImplementedError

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
        """As they were fetched. One that the server has changed by itself is reported again."""
        return {}

    def report(self, api: PluginApi, router_id: str, statuses: dict[str, Any]) -> None:
        raise NotImplementedError

    def poll(self, api: PluginApi) -> Any:
        """Ask the server for what it changes without a message. `is_outdated` gets the answer."""

    def is_outdated(self, router: Router, data: Data, answer: Any) -> bool:
        """Whether the router must be fetched again, given an answer of `poll`."""
        return False

    def describe(self, data: Data, outcome: Outcome) -> Iterable[ServiceRow]:
        """For `status`, `show` and the metrics."""
        return ()

    def limits(self, wanted: Namespace, component: RouterComponent, data: Data | None) -> Iterable[Limit]:
        """For `show`."""
        return ()

    def advice(self, router: Router, data: Data) -> Iterable[str]:
        """What `plan` is to tell an operator who thinks of a takeover."""
        return ()

    def refusal(
        self, wanted: Namespace, router: Router, data: Data, crossing: Crossing
    ) -> Explanation | None:
        """For `plan`: why its rules would drop a connection that is open now, if they would."""
        return None

    def log_line(self, info: RouterInfo, packet: LoggedPacket) -> str | None:
        """None if the packet is not one that its rules have logged."""
        return None
