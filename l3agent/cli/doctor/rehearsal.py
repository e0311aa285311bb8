"""The steps of `run`'s start-up that would change this process, each tried in a child that then ends."""

import json
import logging
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import IO

from oslo_config.cfg import ConfigOpts

from l3agent import loading
from l3agent.admin import guru_meditation
from l3agent.agent import extensions
from l3agent.config import logs
from l3agent.errors import ConfigError, L3AgentError, one_line
from l3agent.host import exclusion, running
from l3agent.rpc.client import RpcClient
from l3agent.rpc.plugin_api import PluginApi

_SECONDS = 60


def apart(step: Callable[..., object], *arguments: object) -> None:
    """Raises ConfigError with the cause if the step fails. Call it before there are threads."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        status = 1
        try:
            signal.alarm(_SECONDS)
            for descriptor in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            step(*arguments)
            status = 0
        except BaseException as error:
            told = (error.cause, error.remedy) if isinstance(error, L3AgentError) else (one_line(error), None)
            os.write(writer, json.dumps([told[0][:1000], told[1]]).encode())
        finally:
            os._exit(status)
    os.close(writer)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    # A process that the step started may still hold the pipe.
    os.set_blocking(reader, False)
    with open(reader, "rb", buffering=0) as pipe:
        told = json.loads(pipe.read(65536) or "[]")
    if status == -signal.SIGALRM:
        raise ConfigError(f"it did not start within {_SECONDS} s")
    if status:
        raise ConfigError(*told or [f"it ended the process, with status {status}"])


def _try_appending(path: Path) -> None:
    try:
        if path.exists():
            os.close(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK))
        else:
            path.parent.stat()
            exclusion.try_writing(path.parent)
    except OSError as error:
        raise ConfigError(f"cannot write to {path} ({error.strerror})") from None


def log(conf: ConfigOpts) -> None:
    """No log file is made: it would belong to whoever asks, and the agent could then not open it."""

    def look_only(handler: logging.FileHandler) -> IO[str]:
        _try_appending(Path(handler.baseFilename))
        return open(os.devnull, "w")

    logging.FileHandler._open = look_only  # type: ignore[method-assign, assignment]
    logs.set_up(conf)
    if conf.log_dir and not conf.log_file and not conf.log_config_append:
        # The file is named after the program, and we may be started under either name.
        _try_appending(Path(conf.log_dir, f"{running.STOCK_NAME}.log"))


def libraries(conf: ConfigOpts) -> None:
    """They read most of their options only when they need them."""
    from oslo_service import service

    for group, opts in service.list_opts():
        conf.register_opts(opts, group)
    guru_meditation.set_up(conf)
    RpcClient(conf)
    for name in set(conf) - {"config_file", "config_dir"}:
        loading.check_values(conf, "DEFAULT", [name])
        if isinstance(conf[name], ConfigOpts.GroupAttr):
            loading.check_values(conf, name, conf[name])


def extension(conf: ConfigOpts, name: str) -> None:
    extensions.load(name, conf.agent_mode, PluginApi(RpcClient(conf), conf.host), {})
