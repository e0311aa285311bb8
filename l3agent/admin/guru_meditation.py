"""Guru Meditation Reports: each thread's stack and the config, on SIGUSR2."""

import signal

from oslo_config.cfg import ConfigOpts
from oslo_reports import guru_meditation_report, opts

import l3agent
from l3agent.errors import ConfigError


class _Package:
    def product_string(self) -> str:
        return "l3agent"

    def version_string_with_package(self) -> str:
        return l3agent.__version__


def set_up(conf: ConfigOpts) -> None:
    opts.set_defaults(conf)
    report = guru_meditation_report.TextGuruMeditation
    # Also where a file is the trigger: oslo.reports would then let the signal end the process.
    report.setup_autorun(_Package(), "l3agent", signum=signal.SIGUSR2, conf=conf)
    if trigger := conf["oslo_reports"].file_event_handler:
        try:
            report.setup_autorun(_Package(), "l3agent", conf=conf)
        except OSError as error:
            raise ConfigError(f"[oslo_reports] file_event_handler: {trigger}: {error.strerror}") from None
