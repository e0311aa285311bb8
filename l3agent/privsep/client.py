"""The service's side of the privileged process. It is started by exec, and again if it dies."""

import contextlib
import functools
import logging
import os
import shlex
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any, cast

from oslo_config import cfg
from oslo_config.cfg import ConfigOpts
from oslo_privsep import comm, daemon

from l3agent.config import flags as command_line
from l3agent.config.settings import DataplaneSettings
from l3agent.errors import ConfigError, DataplaneEnded, DataplaneError, one_line
from l3agent.features import registry
from l3agent.privsep import context, helper_command
from l3agent.state.dataplane import Dataplane

LOG = logging.getLogger(__name__)

_REMEDY = "install the line that `l3agent host-files` prints, or correct [agent] root_helper"
_CONNECT_SECONDS = 10
_ENTRY_POINT = f"{context.__name__}.call"


class _Channel(daemon._ClientChannel):
    def _reader_main(self, reader: Any) -> None:
        def until_reset() -> Iterator[Any]:
            # privsep wakes its callers at the end of the stream, but not when a kill resets it.
            with contextlib.suppress(OSError):
                yield from reader

        super()._reader_main(cast(Any, until_reset()))

    def out_of_band(self, msg: Any) -> None:
        """privsep would give every line to its own logger, for which the config may have no handler."""
        if msg[0] == comm.Message.LOG:
            record = logging.makeLogRecord(msg[1])
            if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                logger.handle(record)


def command_for(conf: ConfigOpts, flags: Sequence[str]) -> list[str]:
    if os.geteuid() == 0:
        command = [sys.executable, "-P", "-m", "l3agent.privsep.helper"]
    else:
        beside = os.path.join(sysconfig.get_path("scripts"), helper_command.PROGRAM)
        try:
            root_helper = shlex.split(conf.agent.root_helper)
        except ValueError as error:
            raise ConfigError(f"[agent] root_helper: {error}") from None
        # rootwrap matches a filter by the bare name, and finds the program itself.
        by_name = any("rootwrap" in word for word in root_helper) or not os.path.exists(beside)
        command = [*root_helper, helper_command.PROGRAM if by_name else beside]
    return [*command, *command_line.of_config(flags)]


def _run_helper(command: list[str], socket_path: str) -> None:
    """Returns once the helper has connected, and has left the dataplane running."""
    # Without a terminal, as under a service manager, sudo fails at once instead of asking for a password.
    helper = subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True, bufsize=0
    )
    assert helper.stdin and helper.stderr
    with contextlib.suppress(BrokenPipeError), helper.stdin:
        helper.stdin.write(os.fsencode(socket_path))
    lines = (line.decode(errors="replace").strip() for line in helper.stderr)
    if status := helper.wait():
        raise OSError([f"exit status {status}", *filter(None, lines)][-1])

    def relay() -> None:
        for line in lines:
            LOG.warning("The dataplane says: %s", line)

    threading.Thread(target=relay, name="Relaying", daemon=True).start()


def _start() -> _Channel:
    command = [*shlex.split(context.CONTEXT.conf.helper_command), *helper_command.ENDING]
    try:
        with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
            path = os.path.join(directory, "privsep.sock")
            listener.bind(path)
            listener.listen(1)
            _run_helper(command, path)
            listener.settimeout(_CONNECT_SECONDS)
            connection = listener.accept()[0]
        connection.settimeout(None)
        return _Channel(connection, context.CONTEXT)
    except (daemon.FailedToDropPrivileges, OSError) as error:
        raise DataplaneError(
            f"the dataplane did not start ({error})", _REMEDY if os.geteuid() else None
        ) from error


class PrivilegedDataplane:
    """Has the methods of `Dataplane`, with positional arguments. `flags` are the command's."""

    def __init__(self, conf: ConfigOpts, flags: Sequence[str]) -> None:
        command = shlex.join(command_for(conf, flags))
        # oslo.config would take a $ in a path for another option's name.
        cfg.CONF.set_default("helper_command", command.replace("$", "$$"), context.CONTEXT.cfg_section)
        self._channel: _Channel | None = None
        self._lock = threading.Lock()
        self._closed = False

    def _connected(self) -> _Channel:
        with self._lock:
            if self._closed:
                raise DataplaneError("the agent is stopping")
            if self._channel is None or not self._channel.reader_thread.is_alive():
                self._channel = _start()
            return self._channel

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            reply = self._connected().remote_call(_ENTRY_POINT, (method, context.encode(arguments)), {}, None)
        except OSError as error:
            raise DataplaneEnded(f"the dataplane process ended: {one_line(error)}") from error
        return context.decode_result(method, reply)

    def __getattr__(self, method: str) -> Any:
        if method not in context.METHODS:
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
def for_command(conf: ConfigOpts, flags: Sequence[str]) -> Iterator[Dataplane]:
    """A dataplane for a command that ends soon. Root has no need of a second process."""
    settings = DataplaneSettings(conf, *_agents_account(conf.state_path))
    settings.validate()
    if os.geteuid() == 0:
        from l3agent.dataplane.linux_dataplane import LinuxDataplane
        from l3agent.dataplane.requirements import raise_file_limit

        raise_file_limit()
        with contextlib.closing(LinuxDataplane(settings, registry.driver_types())) as engine:
            yield engine
    else:
        with contextlib.closing(PrivilegedDataplane(conf, flags)) as remote:
            yield cast(Dataplane, remote)
