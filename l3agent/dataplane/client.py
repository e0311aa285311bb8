"""The service's side of the privileged process. It is started by exec, and again if it dies."""

import contextlib
import functools
import os
import shlex
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from typing import Any, cast

from oslo_config import cfg
from oslo_privsep import daemon

from l3agent.config import derive, loading
from l3agent.dataplane import privileged, wire
from l3agent.dataplane.api import Dataplane
from l3agent.errors import DataplaneError, one_line

HELPER = "l3agent-privsep-helper"
_ENTRY_POINT = f"{privileged.__name__}.call"


class _Channel(daemon.RootwrapClientChannel):
    def _reader_main(self, reader: Any) -> None:
        def until_reset() -> Iterator[Any]:
            # privsep wakes its callers at the end of the stream, but not when a kill resets it.
            with contextlib.suppress(OSError):
                yield from reader

        super()._reader_main(cast(Any, until_reset()))


def helper_command(conf: Any, flags: Sequence[str]) -> list[str]:
    if os.geteuid() == 0:
        command = [sys.executable, "-P", "-m", "l3agent.dataplane.helper"]
    else:
        beside = os.path.join(sysconfig.get_path("scripts"), HELPER)
        root_helper = shlex.split(conf.agent.root_helper)
        # rootwrap matches a filter by the bare name, and finds the program itself.
        by_name = any("rootwrap" in word for word in root_helper) or not os.path.exists(beside)
        command = [*root_helper, HELPER if by_name else beside]
    return [*command, *loading.config_flags(flags)]


class PrivilegedDataplane:
    """Has the methods of `api.Dataplane`, with positional arguments. `flags` are the command's."""

    def __init__(self, conf: Any, flags: Sequence[str]) -> None:
        self._command = helper_command(conf, flags)
        cfg.CONF.set_default("helper_command", shlex.join(self._command), privileged.CONTEXT.cfg_section)
        self._channel: _Channel | None = None
        self._lock = threading.Lock()
        self._closed = False

    def _connected(self) -> _Channel:
        with self._lock:
            if self._closed:
                raise DataplaneError("the agent is stopping")
            if self._channel is None or not self._channel.reader_thread.is_alive():
                try:
                    self._channel = _Channel(privileged.CONTEXT)
                except (daemon.FailedToDropPrivileges, OSError) as error:
                    raise DataplaneError(
                        f"the dataplane did not start ({one_line(error)}): this user must be allowed to run "
                        f"`{shlex.join(self._command)} ...`; see [agent] root_helper"
                    ) from error
            return self._channel

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            reply = self._connected().remote_call(_ENTRY_POINT, (method, wire.encode(arguments)), {}, None)
        except OSError as error:
            raise DataplaneError(f"the dataplane process ended: {one_line(error)}") from error
        return wire.decode_result(method, reply)

    def __getattr__(self, method: str) -> Any:
        if method not in wire.METHODS:
            raise AttributeError(method)
        return functools.partial(self._call, method)

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._closed = True
            if self._channel:
                self._channel.close()


def _agents_account(state_path: str) -> tuple[int, int]:
    """Daemons run as the agent's user. Root stands in for that user, who owns `state_path`."""
    if os.geteuid() == 0:
        with contextlib.suppress(OSError, ValueError):
            owner = os.stat(state_path)
            return owner.st_uid, owner.st_gid
    return os.getuid(), os.getgid()


@contextlib.contextmanager
def for_command(conf: Any, flags: Sequence[str]) -> Iterator[Dataplane]:
    """A dataplane for a command that ends soon. Root has no need of a second process."""
    settings = derive.dataplane(conf, *_agents_account(conf.state_path))
    if os.geteuid() == 0:
        from l3agent.dataplane.engine import Engine
        from l3agent.dataplane.requirements import raise_file_limit

        raise_file_limit()
        with contextlib.closing(Engine(settings)) as engine:
            yield engine
    else:
        with contextlib.closing(PrivilegedDataplane(conf, flags)) as remote:
            yield cast(Dataplane, remote)
