"""A host on which processes run as operators start them."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from testtools import content

from l3agent.cli.invocation import ControlClient, NotRunning
from lab.waiting import wait_for
from tests.hosts.support import system

PROJECT = Path(__file__).parents[3]
VENV = Path(sys.prefix)
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
ROOT_HELPERS = {"sudo": "sudo", "rootwrap": "sudo neutron-rootwrap /etc/neutron/rootwrap.conf"}


def attach(test, name, read):
    """Show what `read` returns at the end of the test, if that fails."""
    test.addCleanup(lambda: test.addDetail(name, content.text_content(read()[-20000:])))


class Process:
    def __init__(self, popen, log):
        self.popen, self.pid, self._log = popen, popen.pid, log

    def output(self):
        """Its standard output and error."""
        return self._log.read_text(errors="replace")

    def check(self):
        assert self.popen.poll() is None, f"it ended with status {self.popen.returncode}:\n{self.output()}"
        return True

    def wait_for(self, condition, what):
        """Fails at once if the process ends."""
        return wait_for(lambda: self.check() and condition(), what)

    def wait(self):
        return self.popen.wait(120)

    def stop(self):
        self.popen.terminate()
        return self.wait()

    def kill(self):
        self.popen.kill()
        return self.wait()


class Node:
    """`host` is the functional tests' host. The in-process dataplane runs only to clean up."""

    def __init__(self, test, host):
        self._test, self.host, self.name = test, host, host.name
        self.flags = ["--config-file", str(host.config_file)]
        host.stop()
        readable = (PROJECT, VENV, Path(sys.base_prefix))
        host.call(system.install, host.cloud.directory / f"{host.name}-system", *readable)

    def configure(self, **config):
        """Change options, by section, in the file that `flags` names."""
        self.host.configure(config)
        self.host.stop()

    def path(self, path):
        """Where the test finds one of this host's files. Absolute symbolic links lead back out."""
        return Path(f"/proc/{self.host.tid}/root{path}")

    def write(self, path, text, mode=0o644, owner="root"):
        file = self.path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(mode)
        if owner != "root":
            os.chown(file, system.UID, system.GID)

    def _arguments(self, command, user, environment, prefix):
        become = [] if user == "root" else ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
        return {
            "args": [str(word) for word in (*prefix, *become, *command)],
            "env": {"PATH": PATH, "LANG": "C.UTF-8", **(environment or {})},
            "stdin": subprocess.DEVNULL,
        }

    def run(self, *command, user="root", environment=None, prefix=(), cwd="/"):
        """Returns the finished process. `prefix` runs as root, and the command as `user`."""
        arguments = self._arguments(command, user, environment, prefix)
        return self.host.call(
            subprocess.run, **arguments, cwd=cwd, capture_output=True, text=True, timeout=180
        )

    def l3agent(self, *arguments, venv=VENV, **keywords):
        return self.run(Path(venv, "bin/l3agent"), *arguments, **keywords)

    def spawn(self, *command, user="root", environment=None, prefix=(), cwd="/"):
        """As `run`, without waiting. The process is killed at the end of the test."""
        arguments = self._arguments(command, user, environment, prefix)
        with tempfile.NamedTemporaryFile(dir=self.host.cloud.directory, delete=False) as log:
            popen = self.host.call(
                subprocess.Popen, **arguments, cwd=cwd, stdout=log, stderr=log, start_new_session=True
            )
        process = Process(popen, Path(log.name))
        self._test.addCleanup(process.kill)
        attach(self._test, f"{self.name}-{process.pid}", process.output)
        return process

    def install_rootwrap(self):
        """What Neutron's packages install, without any filter."""
        program = f"#!{sys.executable}\nfrom oslo_rootwrap.cmd import main\nmain()\n"
        self.write("/usr/local/bin/neutron-rootwrap", program, 0o755)
        options = f"filters_path = /etc/neutron/rootwrap.d\nexec_dirs = {PATH.replace(':', ',')}\n"
        self.write("/etc/neutron/rootwrap.conf", f"[DEFAULT]\n{options}")
        self.path("/etc/neutron/rootwrap.d").mkdir(exist_ok=True)
        line = "neutron ALL = (root) NOPASSWD: /usr/local/bin/neutron-rootwrap /etc/neutron/rootwrap.conf *\n"
        self.write("/etc/sudoers.d/neutron", line, 0o440)

    def allow(self, through="sudo", venv=VENV):
        """Let `neutron` start this venv's dataplane, and give it `state_path`."""
        helper = Path(venv, "bin/l3agent-privsep-helper")
        self.configure(agent={"root_helper": ROOT_HELPERS[through]})
        if through == "rootwrap":
            self.install_rootwrap()
            line = f"l3agent: CommandFilter, {helper}, root"
            self.write("/etc/neutron/rootwrap.d/l3agent.filters", f"[Filters]\n{line}\n")
        else:
            line = f"neutron ALL = (root) NOPASSWD: {shlex.quote(str(helper))}\n"
            self.write("/etc/sudoers.d/l3agent", line, 0o440)
        state = self.path(self.host.conf.state_path)
        state.mkdir(parents=True, exist_ok=True)
        shutil.chown(state, system.UID, system.GID)

    def start(self, *flags, user="root", through="sudo", venv=VENV, wait=True, **keywords):
        """`l3agent run`, with `self.flags` if given none. `neutron` goes `through` sudo or rootwrap."""
        if user != "root":
            self.allow(through, venv)
        self.host.cloud.wire()
        agent = self.spawn(Path(venv, "bin/l3agent"), "run", *(flags or self.flags), user=user, **keywords)
        if wait:
            self.wait_until_ready(agent)
        return agent

    def status(self):
        """What `l3agent status --json` prints, or None. It asks at the `state_path` of `self.flags`."""
        try:
            return self.host.call(lambda: ControlClient(self.flags).ask("status", router=None))
        except NotRunning:
            return None

    def wait_until_ready(self, agent):
        agent.wait_for(lambda: (self.status() or {}).get("ready"), f"the agent of {self.name} to be ready")
