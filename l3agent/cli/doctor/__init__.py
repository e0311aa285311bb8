"""`l3agent doctor`: whether this host can run the agent."""

import logging
import os
import pwd
import shlex
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from l3agent.cli import output
from l3agent.cli.arguments import new_parser
from l3agent.errors import ConfigError, one_line

if TYPE_CHECKING:
    from l3agent.host.running import RunningAgent
    from l3agent.state.diagnostics import Finding

_USAGE = "l3agent doctor [--json] [FLAGS OF run]"
_DESCRIPTION = """Check that `l3agent run` would start with these flags, and that its daemons work.

Without flags it takes those of the agent that runs here, ours or stock, and root also takes its user.
With flags, run it as the agent's user. It changes nothing, and works beside either agent or none.
Exit status: 0 no errors, 1 errors."""
_KEYS = ("check", "level", "text", "remedy")


def _stand_in_for(agent: "RunningAgent") -> None:
    """Take on the agent's user and working directory, which decide what can be read and run."""
    try:
        os.chdir(agent.directory or "/")
        if os.geteuid() == 0 and agent.uid:
            user = pwd.getpwuid(agent.uid)
            os.initgroups(user.pw_name, user.pw_gid)
            os.setgid(user.pw_gid)
            os.setuid(user.pw_uid)
            os.environ["HOME"] = user.pw_dir
        for path in (sys.executable, __file__):
            open(path, "rb").close()
    except KeyError:
        raise ConfigError(f"the user of {agent} is unknown here", "run this in its container") from None
    except OSError as error:
        raise ConfigError(f"the user of {agent} cannot open {error.filename} ({error.strerror})") from None


def _examine(given: list[str]) -> Iterator["Finding"]:
    """Make the checks, in the order of `run`, whose first steps must come before most imports."""
    from l3agent.host import compatibility
    from l3agent.state.diagnostics import Finding

    # The libraries' notices are not findings.
    logging.getLogger().addHandler(logging.NullHandler())
    try:
        compatibility.check_libraries()
        from l3agent import loading
        from l3agent.cli import invocation

        flags, agent = invocation.choose(given)
        if agent:
            yield Finding("flags", "ok", f"those of {agent}: {shlex.join(flags) or 'none'}")
            _stand_in_for(agent)
        conf = loading.load(flags, usage=_USAGE)
        if compatibility.backend(conf) == "threading":
            from oslo_service import backend

            backend.init_backend(backend.BackendType.THREADING)
        from l3agent.cli.doctor import checks

        yield from checks.examine(conf, flags)
    except ConfigError as error:
        yield Finding("config", "error", one_line(error), "correct it, and run this again")


def main(argv: list[str]) -> int:
    parser = new_parser("doctor", _DESCRIPTION, "sudo l3agent doctor", config=False)
    parser.usage, parser.allow_abbrev = _USAGE, False
    arguments, flags = parser.parse_known_args(argv)

    findings, found = _examine(flags), []
    # Line by line, as some checks wait for an answer.
    for finding in findings:
        found.append(finding)
        if not arguments.json:
            level = output.paint(f"{finding.level:<9}")
            print(f"{level}{finding.check:<20}{output.printable(finding.text)}", flush=True)
            if finding.remedy:
                print(f"{'':<29}remedy: {output.printable(finding.remedy)}", flush=True)
    healthy = all(finding.level != "error" for finding in found)
    if arguments.json:
        output.print_json(
            {"healthy": healthy, "findings": [{key: getattr(each, key) for key in _KEYS} for each in found]}
        )
    return 0 if healthy else 1
