"""`l3agent run`: the agent. It takes the stock agent's flags."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

# Set, to the process's name, for the second start of the interpreter, in which eventlet patches it before
# anything is imported.
_PATCH_FIRST = "L3AGENT_EVENTLET"
_NAME = Path("/proc/self/comm")
# By default these would end the process, so they are held back, also across exec, until they have handlers.
_HELD = {signal.SIGHUP, signal.SIGUSR2}


def _run(argv: list[str], patched: bool) -> int:
    from l3agent.host import compatibility

    # Before they are imported, which old ones may not survive.
    compatibility.check_libraries()
    from l3agent import loading

    conf = loading.load(
        argv,
        usage="l3agent run [--config-file FILE]... [--config-dir DIR]... [OPTIONS]",
        description="Run the agent.",
        epilog="example: l3agent run --config-file neutron.conf --config-file l3_agent.ini",
    )
    backend_name = compatibility.backend(conf)
    if backend_name == "eventlet" and not patched:
        again = os.environ | {_PATCH_FIRST: os.fsdecode(_NAME.read_bytes().rstrip(b"\n"))}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], again)

    from oslo_service import backend

    from l3agent import runtime_tuning

    runtime_tuning.import_without_eventlet("futurist", "oslo_utils.eventletutils")
    # Before oslo.messaging is imported: up to 17, that chooses eventlet.
    backend.init_backend(backend.BackendType(backend_name))
    runtime_tuning.import_without_eventlet("oslo_messaging")
    from l3agent.admin import operations
    from l3agent.cli.run import launcher

    operations.set_up_guru_meditation(conf)
    # The config has only just been read.
    signal.signal(signal.SIGHUP, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _HELD)
    return launcher.run(conf, argv, backend_name)


def main(argv: list[str]) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, _HELD)
    name = os.environ.pop(_PATCH_FIRST, "")
    if name:
        # Health checks look for the stock agent's name, which exec has replaced with the interpreter's.
        _NAME.write_bytes(os.fsencode(name))
        import eventlet

        eventlet.monkey_patch()

    from l3agent import ending

    with ending.on_failure():
        ending.now(_run(argv, patched=bool(name)))
