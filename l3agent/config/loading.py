"""Read flags and config files into oslo.config's global CONF, which the oslo libraries use."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, cast

from oslo_config import cfg
from oslo_log import log

import l3agent
from l3agent.config import flags as command_line
from l3agent.config import ini, options
from l3agent.config.conf import Conf
from l3agent.errors import ConfigError, one_line

# Without flags, the stock agent's default files are read.
_PROJECT, _PROGRAM = "neutron", "neutron-l3-agent"


def _register(conf: cfg.ConfigOpts) -> None:
    conf.register_cli_opt(options.STATE_PATH)
    for group, opts in options.GROUPS.items():
        conf.register_opts(opts, None if group == "DEFAULT" else group)
    log.register_options(conf)


def _reread(conf: cfg.ConfigOpts) -> object:
    """What SIGHUP does."""
    try:
        with ini.tolerant():
            return cfg.ConfigOpts.mutate_config_files(conf)
    except (OSError, log.LogConfigError) as error:
        raise ConfigError(one_line(error)) from None


def load(flags: Sequence[str], conf: cfg.ConfigOpts = cfg.CONF, **help_text: Any) -> Conf:
    """Every option of ours is read once here, so that a bad value stops start-up and nothing later."""
    _register(conf)
    try:
        with ini.tolerant():
            conf(list(flags), project=_PROJECT, prog=_PROGRAM, version=l3agent.__version__, **help_text)
    except cfg.Error as error:
        raise ConfigError(one_line(error).partition(": ")[2]) from None
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename} ({error.strerror})") from None
    loaded = cast(Conf, conf)
    loaded.mutate_config_files = functools.partial(_reread, conf)
    for group, opts in options.list_opts():
        check_values(loaded, group, (opt.dest for opt in opts))
    return loaded


def check_values(conf: Conf, group: str, names: Iterable[str]) -> None:
    for name in names:
        try:
            (conf if group == "DEFAULT" else conf[group])[name]
        except (cfg.Error, ValueError, RecursionError) as error:
            cause = one_line(error).partition(": ")[2].rpartition(" is not valid: ")[2]
            raise ConfigError(f"[{group}] {name}: {cause}") from None


def check_flags(flags: Sequence[str], usage: str, prog: str) -> None:
    """Exit as `run` does if it has no such flags. No file is read, as an image is built without them."""
    conf = cfg.ConfigOpts()
    _register(conf)
    others = command_line.split(flags)[1]
    conf(others, prog=prog, usage=usage, default_config_files=[], default_config_dirs=[])
