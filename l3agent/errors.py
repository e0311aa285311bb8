"""Errors whose message is meant for the operator."""

import contextlib
import errno
import re
from types import TracebackType


class L3AgentError(Exception):
    """The message is one line that names the cause and, where there is one, the remedy."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        # privsep and pickle rebuild an exception from these.
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}: {self.remedy}" if self.remedy else self.cause


class ConfigError(L3AgentError):
    """A config file or an option cannot be used."""


class MalformedInput(L3AgentError):
    """A reply, notification or saved file does not hold what it should."""


class ServerError(L3AgentError):
    """The Neutron server answered a call with an error."""


class ServerUnreachable(L3AgentError):
    """A call got no answer: the broker or the server is away."""


class ServerTimeout(ServerUnreachable):
    """A call was sent, and no answer came in time."""


class NoListener(ServerUnreachable):
    """The broker has no queue for a call."""


class Unknown(L3AgentError):
    """An answer is missing, which is not the same as an empty one."""


class DataplaneError(L3AgentError):
    """The host could not be read or programmed."""


class DataplaneEnded(DataplaneError):
    """The dataplane's process died during a call."""


class RefusedCall(DataplaneError):
    """The privileged process was handed something that it does not accept."""


def one_line(error: BaseException) -> str:
    """Describe any exception in a single line."""
    lines = str(error).strip().splitlines()
    text = lines[0] if lines else ""
    if isinstance(error, L3AgentError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class failure_means_no(contextlib.suppress):
    """Suppress an OSError, which shows that something is gone or does not answer.

    A lack of descriptors or memory in this process shows nothing of the kind, and is raised.
    """

    def __init__(self) -> None:
        super().__init__(OSError)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        return isinstance(error, OSError) and error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def require_version(name: str, version: str, lowest: str) -> None:
    if _numbers(version) < _numbers(lowest):
        raise DataplaneError(f"{name} {version} is too old", f"install {lowest} or later")
