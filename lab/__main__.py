"""A lab that stays up. Run it as tools/lab."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from lab.cloud import DIRECTORY_VARIABLE, Lab
from lab.config import OVN_PLUGIN
from lab.hosts import HOSTS
from lab.release import NEUTRON_VENV, VENV
from lab.waiting import LabError, wait_for

ROOT = Path(__file__).resolve().parent.parent


def _birth(pid: int) -> str | None:
    """When a live process started, which tells it from a later one with the same id."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    except OSError:
        return None
    return None if state == "Z" else fields[18]


def _keeper(directory: Path) -> int | None:
    """The process that holds the lab's namespaces."""
    if not (directory / "keeper").exists():
        return None
    pid, birth = (directory / "keeper").read_text().split()
    return int(pid) if _birth(int(pid)) == birth else None


def _enter(directory: Path, command: list[str]) -> int:
    keeper = _keeper(directory)
    if not keeper:
        raise LabError(f"no lab is up in {directory}: start one with `tools/lab up`")
    environment = {
        **os.environ,
        DIRECTORY_VARIABLE: str(directory),
        "L3AGENT_ISOLATED": "1",
        "OS_CLIENT_CONFIG_FILE": str(directory / "etc" / "clouds.yaml"),
        "OS_CLOUD": "lab",
        "PATH": f"{VENV / 'bin'}:{os.environ['PATH']}:/usr/sbin:/sbin",
        "PYTHONPATH": str(ROOT),
        "no_proxy": "*",
        "NO_PROXY": "*",
    }
    spaces = [f"--mount=/proc/{keeper}/ns/mnt", f"--net=/proc/{keeper}/ns/net"]
    spaces.append(f"--pid=/proc/{keeper}/ns/pid_for_children")
    # A shell's cd, as nsenter's --wd would keep the directory of the outer mount namespace.
    here = ["sh", "-c", 'cd "$0" && exec "$@"', str(Path.cwd())]
    return subprocess.run(["nsenter", *spaces, *here, *command], env=environment).returncode


def _create_namespaces(directory: Path) -> None:
    if _keeper(directory):
        raise LabError(f"a lab is already up in {directory}")
    if (directory / "keeper").exists():
        shutil.rmtree(directory)
    directory.mkdir(parents=True, exist_ok=True)
    if any(directory.iterdir()):
        raise LabError(f"{directory} holds something other than a lab: choose another --dir")
    keeper = subprocess.Popen(
        [ROOT / "tools/isolate", "sh", "-c", "echo ready; exec sleep infinity >&- 2>&-"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        text=True,
    )
    assert keeper.stdout
    if (line := keeper.stdout.readline().strip()) != "ready":
        raise LabError(f"cannot create namespaces: {line}")
    (directory / "keeper").write_text(f"{keeper.pid} {_birth(keeper.pid)}")


def _down(directory: Path) -> None:
    if keeper := _keeper(directory):
        os.kill(keeper, signal.SIGKILL)
        wait_for(lambda: not _keeper(directory), "the lab to end")


def _inside(lab: Lab, arguments: argparse.Namespace) -> int:
    if arguments.action == "up":
        start = time.monotonic()
        lab.start(arguments.plugin, venv=arguments.server_venv.absolute(), keystone=arguments.keystone)
        lab.use_hosts(arguments.hosts, None if arguments.agent == "none" else arguments.agent)
        print(f"up after {time.monotonic() - start:.0f} s; logs are in {lab.directory / 'log'}")
    elif arguments.action in ("agent", "server") and lab.server.has_ovn:
        raise LabError("a lab with ML2/OVN has no other agent or plugin: take it down, and start another")
    elif arguments.action == "agent":
        lab.use_hosts(arguments.hosts, None if arguments.agent == "none" else arguments.agent)
    elif arguments.action == "server":
        lab.server.stop()
        lab.server.use(arguments.plugin, venv=lab.server.venv)
    elif arguments.action == "vm":
        networks = lab.api.find("networks", name=arguments.network)
        if len(networks) != 1:
            raise LabError(f"{len(networks)} networks are called {arguments.network}")
        vm = lab.vm(arguments.name, networks[0], arguments.host)
        vm.wait_active()
        print(vm.path.name, *(fixed["ip_address"] for fixed in vm.port["fixed_ips"]))
    elif arguments.action == "wipe":
        lab.wipe()
    else:
        command = arguments.command or ["bash"]
        if arguments.on:
            host = lab.control if arguments.on == "control" else lab.host(arguments.on)
            if not host.booted:
                raise LabError(f"{host.name} is not up: add it with `tools/lab agent l3agent {host.name}`")
            command = host.command(*command)
        return subprocess.run(command).returncode
    return 0


def _parser() -> argparse.ArgumentParser:
    agents, plugins = ("l3agent", "stock", "none"), ("router", "l3agent-router")
    parser = argparse.ArgumentParser(prog="tools/lab", description="A real Neutron cloud in namespaces.")
    parser.add_argument("--dir", type=Path, default=ROOT / ".lab", help="the lab's files (default: .lab)")
    actions = parser.add_subparsers(dest="action", required=True)
    up = actions.add_parser("up", help="start a lab and leave it running")
    up.add_argument("--hosts", nargs="*", choices=HOSTS, default=["net1", "cmp1", "cmp2"])
    up.add_argument("--agent", choices=agents, default="l3agent")
    up.add_argument(
        "--plugin", choices=[*plugins, OVN_PLUGIN], default="router", help=f"{OVN_PLUGIN} makes it ML2/OVN"
    )
    up.add_argument("--keystone", action="store_true", help="put Neutron's API behind Keystone")
    up.add_argument(
        "--server-venv", type=Path, default=NEUTRON_VENV, help="run the server from another environment"
    )
    actions.add_parser("down", help="end the lab and all that runs in it")
    run = actions.add_parser("run", help="run a command (default: a shell) in the lab")
    run.add_argument("--on", choices=["control", *HOSTS], help="on this host")
    run.add_argument("command", nargs=argparse.REMAINDER)
    agent = actions.add_parser("agent", help="put an L3 agent on hosts, adding those that are missing")
    agent.add_argument("agent", choices=agents)
    agent.add_argument("hosts", nargs="+", choices=HOSTS)
    server = actions.add_parser("server", help="restart the Neutron server with this L3 plugin")
    server.add_argument("plugin", choices=plugins)
    vm = actions.add_parser("vm", help="boot a VM, and print its namespace and addresses")
    vm.add_argument("name")
    vm.add_argument("network")
    vm.add_argument("host", choices=HOSTS)
    actions.add_parser("wipe", help="delete all VMs and Neutron resources")
    return parser


def main() -> int:
    arguments = _parser().parse_args()
    try:
        if inside := os.environ.get(DIRECTORY_VARIABLE):
            if arguments.action == "down" or (arguments.action == "up" and Lab(Path(inside)).control.booted):
                raise LabError("leave the lab's shell first")
            return _inside(Lab(Path(inside)), arguments)
        directory = arguments.dir.resolve()
        if arguments.action == "down":
            _down(directory)
            return 0
        if arguments.action == "up":
            _create_namespaces(directory)
        status = _enter(directory, [sys.executable, "-m", "lab", *sys.argv[1:]])
        if status and arguments.action == "up":
            _down(directory)
        return status
    except LabError as error:
        print(f"lab: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
