"""`l3agent host-files`: the sudoers line, the rootwrap filter and a unit drop-in."""

import contextlib
import grp
import os
import pwd
import shutil
import sysconfig

from l3agent import loading
from l3agent.cli import invocation, output
from l3agent.cli.arguments import new_parser
from l3agent.host import setup_files
from l3agent.privsep import helper_command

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
                f"l3agent host-files: no agent runs here and no flags were given, so this is for {' '.join(flags)}"
            )
        else:
            with contextlib.suppress(KeyError):
                user = pwd.getpwuid(agent.uid).pw_name
    user = group = arguments.user or user
    with contextlib.suppress(KeyError):
        group = grp.getgrgid(pwd.getpwnam(user).pw_gid).gr_name
    setup = setup_files.Setup(_scripts(helper_command.PROGRAM), flags, user, group, agent and agent.directory)
    setup.check()
    writers = {"sudoers": setup_files.sudoers, "rootwrap": setup_files.rootwrap, "unit": setup_files.unit}
    if only:
        print(writers[only](setup), end="")
    else:
        print("\n".join(f"==> {_PLACES[name]}\n{write(setup)}" for name, write in writers.items()), end="")
    if only in (None, "sudoers"):
        for word in setup_files.beyond_sudo_rs(setup):
            output.say(f"l3agent host-files: sudo can match {word}, but sudo-rs cannot")
    return 0
