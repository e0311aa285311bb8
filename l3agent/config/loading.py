"""Read flags and config files into oslo.config's global CONF, which the oslo libraries use."""

import argparse
import functools
import os
from collections.abc import Sequence
from typing import Any

from oslo_config import cfg
from oslo_log import log

import l3agent
from l3agent.config import ini, options
from l3agent.errors import ConfigError, one_line

# Without flags, the stock agent's default files are read.
_PROJECT, _PROGRAM = "neutron", "neutron-l3-agent"


def load(flags: Sequence[str], conf: Any = cfg.CONF, **help_text: str) -> Any:
    """Every option of ours is read once here, so that a bad value stops start-up and nothing later."""
    ini.install()
    conf.register_cli_opt(options.STATE_PATH)
    for group, opts in options.GROUPS.items():
        conf.register_opts(opts, None if group == "DEFAULT" else group)
    log.register_options(conf)
    try:
        conf(list(flags), project=_PROJECT, prog=_PROGRAM, version=l3agent.__version__, **help_text)
    except cfg.Error as error:
        raise ConfigError(one_line(error).partition(": ")[2]) from None
    for group, opts in options.list_opts():
        for opt in opts:
            try:
                (conf if group == "DEFAULT" else conf[group])[opt.dest]
            except (cfg.Error, ValueError, RecursionError) as error:
                cause = one_line(error).partition(": ")[2].rpartition(" is not valid: ")[2]
                raise ConfigError(f"[{group}] {opt.name}: {cause}") from None
    return conf


def config_flags(flags: Sequence[str]) -> list[str]:
    """Of a command's flags, those with which another process gets the same options, in their order."""
    parser = argparse.ArgumentParser(add_help=False)
    for flag in ("--config-file", "--config-dir", "--state_path"):
        parser.add_argument(flag, dest="kept", action="append", type=functools.partial(_absolute, flag))
    return [word for pair in parser.parse_known_args(flags)[0].kept or () for word in pair]


def _absolute(flag: str, path: str) -> tuple[str, str]:
    return flag, os.path.abspath(os.path.expanduser(path))
