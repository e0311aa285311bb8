"""`l3agent host-files`: the sudoers line, the rootwrap filter and a unit drop-in."""

import contextlib
import grp
import os
import pwd
import re
import shutil
import sysconfig
from collections.abc import Sequence
from typing import NamedTuple

from l3agent import loading
from l3agent.cli import invocation, output
from l3agent.cli.arguments import new_parser
from l3agent.config import flags as command_line
from l3agent.errors import ConfigError
from l3agent.privsep import helper_command

_PINNED = "# It allows the dataplane with these config flags alone. Print it again when they change.\n"
# What any unit that runs the agent needs. The reasons are in l3agent.service.
_SERVICE = """\
Type=notify
Restart=always
RestartSec=2
TimeoutStartSec=15min
WatchdogSec=60
KillMode=process
TasksMax=infinity
LimitNOFILE=65536
OOMPolicy=continue
"""
_USAGE = "l3agent host-files [sudoers | rootwrap | unit] [--user USER] [FLAGS OF run]"
_DESCRIPTION = """Print the files that let this host run the agent with these flags.

Without flags it takes those of the agent that runs here, ours or stock. It changes nothing.
Name one file to get only its text."""
_EXAMPLE = "l3agent host-files sudoers | install -m 440 /dev/stdin /etc/sudoers.d/l3agent"
_PLACES = {
    "sudoers": "/etc/sudoers.d/l3agent, if [agent] root_helper is sudo",
    "rootwrap": "/etc/neutron/rootwrap.d/l3agent.filters, if it is neutron-rootwrap",
    "unit": "/etc/systemd/system/neutron-l3-agent.service.d/l3agent.conf",
}


class Setup(NamedTuple):
    # The directory of our programs.
    scripts: str
    flags: Sequence[str]
    user: str
    group: str
    directory: str | None = None

    @property
    def helper(self) -> str:
        return os.path.join(self.scripts, helper_command.PROGRAM)

    def check(self) -> None:
        for word in (self.scripts, *self.flags, self.directory or ""):
            if not word.isprintable():
                raise ConfigError(f"{word!r} has a character that these files cannot hold: rename it")
        for name in (self.user, self.group):
            if not re.fullmatch(r"[a-z0-9_][\w.-]*", name, re.ASCII):
                raise ConfigError(f"{name!r} is not a plain user or group name", "give another with --user")


def _for_sudoers(word: str) -> str:
    # sudo takes one level of backslashes away as it reads the line, and another as it matches the pattern.
    return re.sub(r"[ ,:=#*?\[\]]", r"\\\g<0>", word.replace("\\", "\\" * 4))


def beyond_sudo_rs(setup: Setup) -> list[str]:
    """The words that only the original sudo can match."""
    words = (setup.helper, *helper_command.arguments(setup.flags))
    return [word for word in words if re.search(r"[ \\*?\[\]]", word)]


def sudoers(setup: Setup) -> str:
    command = " ".join(map(_for_sudoers, (setup.helper, *helper_command.arguments(setup.flags))))
    return f"# From `l3agent host-files sudoers`.\n{_PINNED}{setup.user} ALL = (root) NOPASSWD: {command}\n"


def _for_rootwrap(word: str) -> str:
    """Escape a word for a filter. rootwrap splits at commas and strips spaces before it makes a pattern."""
    special = {",": r"\x2c", " ": r"\x20", "-": "-"}
    return "".join(special.get(c) or (re.escape(c) if c.isascii() else ascii(c)[1:-1]) for c in word)


def rootwrap(setup: Setup) -> str:
    if "," in setup.helper:
        raise ConfigError(f"rootwrap cannot name {setup.helper}", "install l3agent in a path without a comma")
    patterns = ", ".join(map(_for_rootwrap, (helper_command.PROGRAM, *helper_command.arguments(setup.flags))))
    return (
        f"# From `l3agent host-files rootwrap`.\n{_PINNED}"
        f"[Filters]\nl3agent: RegExpFilter, {setup.helper}, root, {patterns}\n"
    )


def _for_systemd(word: str) -> str:
    if re.fullmatch(r"[\w@+=:,./-]+", word):
        return word
    return '"' + re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%") + '"'


def unit(setup: Setup) -> str:
    # Variables are expanded in the arguments, but not in the program.
    flags = (flag.replace("$", "$$") for flag in command_line.absolute(setup.flags))
    command = " ".join(map(_for_systemd, (os.path.join(setup.scripts, "l3agent"), "run", *flags)))
    directory = setup.directory not in (None, "/") and str(setup.directory).replace("%", "%%")
    return (
        "# From `l3agent host-files unit`: a drop-in for the stock agent's unit, or for l3agent.service.\n"
        f"[Service]\nExecStart=\nExecStart={command}\nUser={setup.user}\nGroup={setup.group}\n"
        + (f"WorkingDirectory={directory}\n" if directory else "")
        + _SERVICE
    )


def _scripts(helper: str) -> str:
    beside = sysconfig.get_path("scripts")
    return os.path.dirname(shutil.which(helper, path=beside) or shutil.which(helper) or f"{beside}/")


def main(argv: list[str]) -> int:
    parser = new_parser("host-files", _DESCRIPTION, _EXAMPLE, json=False, config=False)
    parser.usage, parser.allow_abbrev = _USAGE, False
    parser.add_argument("--user", help="the agent's user (default: the running agent's, or else neutron)")
    arguments, flags = parser.parse_known_args(argv)
    only = flags.pop(0) if flags and flags[0] in _PLACES else None

    loading.check_flags(flags, _USAGE, parser.prog)
    agent, user = None, "neutron"
    if not flags:
        flags, agent = invocation.choose(())
        if agent is None:
            flags = [word for path in invocation.USUAL_FILES for word in ("--config-file", path)]
            output.say(
                "l3agent host-files: no agent runs here and no flags were given, so this is for "
                f"{' '.join(flags)}"
            )
        else:
            with contextlib.suppress(KeyError):
                user = pwd.getpwuid(agent.uid).pw_name
    user = group = arguments.user or user
    with contextlib.suppress(KeyError):
        group = grp.getgrgid(pwd.getpwnam(user).pw_gid).gr_name
    setup = Setup(_scripts(helper_command.PROGRAM), flags, user, group, agent and agent.directory)
    setup.check()
    writers = {"sudoers": sudoers, "rootwrap": rootwrap, "unit": unit}
    if only:
        print(writers[only](setup), end="")
    else:
        print("\n".join(f"==> {_PLACES[name]}\n{write(setup)}" for name, write in writers.items()), end="")
    if only in (None, "sudoers"):
        for word in beyond_sudo_rs(setup):
            output.say(f"l3agent host-files: sudo can match {word}, but sudo-rs cannot")
    return 0
