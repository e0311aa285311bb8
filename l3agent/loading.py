"""Read flags and config files into oslo.config's global CONF, which the oslo libraries use."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from oslo_config import cfg
from oslo_config.cfg import ConfigOpts
from oslo_log import log

import l3agent
from l3agent.config import flags as command_line
from l3agent.config import ini, options
from l3agent.config.settings import AgentSettings, DataplaneSettings, OvsSettings, Settings, host_settings
from l3agent.errors import ConfigError, one_line
from l3agent.features import registry

# Without flags, the stock agent's default files are read.
_PROJECT, _PROGRAM = "neutron", "neutron-l3-agent"
# Of the libraries' options in [DEFAULT], those that every deployment depends on.
_OF_LIBRARIES = {"transport_url", "control_exchange", "debug", "log_file", "log_dir", "use_journal"}


def settings_classes() -> list[type[Settings]]:
    of_features = (kind for feature in registry.feature_types() for kind in feature.settings_classes)
    return list(dict.fromkeys([AgentSettings, DataplaneSettings, OvsSettings, *of_features]))


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    """All options by group, also for oslo-config-generator and oslo-config-validator."""
    groups = {group: {opt.dest: opt for opt in opts} for group, opts in options.GROUPS.items()}
    for group, opt in (each for kind in settings_classes() for each in kind.declared().values()):
        groups.setdefault(group, {})[opt.dest] = opt
    return [(group, list(opts.values())) for group, opts in groups.items()]


def _register(conf: ConfigOpts) -> None:
    conf.register_cli_opt(options.STATE_PATH)
    for group, opts in list_opts():
        conf.register_opts(opts, None if group == "DEFAULT" else group)
    log.register_options(conf)


def _reread(conf: ConfigOpts) -> object:
    """What SIGHUP does."""
    try:
        with ini.as_parser():
            return ConfigOpts.mutate_config_files(conf)
    except (OSError, log.LogConfigError) as error:
        raise ConfigError(one_line(error)) from None


def load(flags: Sequence[str], conf: ConfigOpts = cfg.CONF, **help_text: Any) -> ConfigOpts:
    """Every option of ours is read once here, so that a bad value stops start-up and nothing later."""
    _register(conf)
    try:
        with ini.as_parser():
            conf(list(flags), project=_PROJECT, prog=_PROGRAM, version=l3agent.__version__, **help_text)
    except cfg.Error as error:
        raise ConfigError(one_line(error).partition(": ")[2]) from None
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename} ({error.strerror})") from None
    conf.mutate_config_files = functools.partial(_reread, conf)  # type: ignore[method-assign, assignment]
    for group, opts in list_opts():
        check_values(conf, group, (opt.dest for opt in opts))
    return conf


def defaults(**values: object) -> ConfigOpts:
    """A config that reads no file, and has these values in place of the defaults.

    Names are unique across groups.
    """
    conf = ConfigOpts()
    _register(conf)
    conf([], default_config_files=[], default_config_dirs=[])
    groups = {opt.dest: group for group, opts in list_opts() for opt in opts}
    for name, value in values.items():
        conf.set_override(name, value, None if groups[name] == "DEFAULT" else groups[name])
    return conf


def validate(conf: ConfigOpts) -> None:
    """Raise ConfigError if a value is of no use, or a feature cannot take the stock agent's place."""
    for kind in settings_classes():
        kind(conf).validate()
    for feature in registry.features(host_settings(conf), conf):
        feature.validate()


def config_places(conf: ConfigOpts, flags: Sequence[str]) -> list[str]:
    """The files and directories, in the order in which they are read."""
    config = command_line.of_config(flags)
    return [
        *(() if "--config-file" in config else conf.default_config_files),
        *(() if "--config-dir" in config else conf.default_config_dirs),
        *(path for flag, path in zip(config[::2], config[1::2], strict=True) if flag != "--state_path"),
    ]


def config_files(conf: ConfigOpts, flags: Sequence[str]) -> list[str]:
    places = map(Path, config_places(conf, flags))
    return [str(file) for at in places for file in (sorted(at.glob("[!.]*.conf")) if at.is_dir() else [at])]


def doubts(conf: ConfigOpts, flags: Sequence[str]) -> Iterator[str]:
    """A line for each setting in the config files that is written so that it has no effect."""
    known = {group.lower(): {opt.dest for opt in opts} for group, opts in list_opts()}
    known["default"] |= _OF_LIBRARIES
    for path in config_files(conf, flags):
        yield from (f"{path}: {doubt}" for doubt in ini.doubts(ini.read(path), known))


def check_values(conf: ConfigOpts, group: str, names: Iterable[str]) -> None:
    for name in names:
        try:
            (conf if group == "DEFAULT" else conf[group])[name]
        except (cfg.Error, ValueError, RecursionError) as error:
            cause = one_line(error).partition(": ")[2].rpartition(" is not valid: ")[2]
            raise ConfigError(f"[{group}] {name}: {cause}") from None


def check_flags(flags: Sequence[str], usage: str, prog: str) -> None:
    """Exit as `run` does if it has no such flags. No file is read, as an image is built without them."""
    conf = ConfigOpts()
    _register(conf)
    others = command_line.split(flags)[1]
    conf(others, prog=prog, usage=usage, default_config_files=[], default_config_dirs=[])
