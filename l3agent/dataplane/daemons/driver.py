"""What the supervisor needs of each kind of daemon."""

import abc
from collections.abc import Callable, Iterable

from l3agent.dataplane.change import Change
from l3agent.errors import DataplaneError
from l3agent.model.namespace_id import NamespaceId
from l3agent.state.namespace import Namespace


class DaemonDriver(abc.ABC):
    """Several namespaces are worked on at once, but each by one thread at a time."""

    @abc.abstractmethod
    def plan(self, wanted: Namespace, primary: bool | None) -> list[Change]:
        """The namespace's links and addresses are in place when these run.

        `primary` is its HA role, and None without HA. Each transition is followed by a call.
        """

    @abc.abstractmethod
    def plan_removal(self, name: NamespaceId) -> list[Change]:
        """For a namespace that is about to go, or has gone."""

    @abc.abstractmethod
    def leftovers(self) -> Iterable[NamespaceId]:
        """The namespaces that it has files or daemons for."""

    @abc.abstractmethod
    def finish_release(self, name: NamespaceId) -> None:
        """The stock agent serves the namespace now. Drop what is still ours."""

    def pids(self, wanted: Namespace) -> Iterable[int | None]:
        """When one of these processes ends, the namespace gets a pass."""
        return ()


def guarded(what: str, plan: Callable[[], list[Change]]) -> list[Change]:
    """A daemon that cannot even be planned becomes one step that fails."""
    try:
        return plan()
    except DataplaneError as error:
        failure = error

    def fail() -> None:
        raise failure

    return [Change("add", "daemon", what, fail)]
