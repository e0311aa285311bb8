"""`l3agent run`: the agent. It takes the stock agent's flags."""

import os
import sys

# Set for the second start of the interpreter, in which eventlet patches it before anything is imported.
_PATCH_FIRST = "L3AGENT_EVENTLET"


def main(argv: list[str]) -> int:
    patched = bool(os.environ.pop(_PATCH_FIRST, ""))
    if patched:
        import eventlet

        eventlet.monkey_patch()

    from l3agent.config import loading

    conf = loading.load(
        argv,
        usage="l3agent run [--config-file FILE]... [--config-dir DIR]... [OPTIONS]",
        description="Run the agent.",
        epilog="example: l3agent run --config-file neutron.conf --config-file l3_agent.ini",
    )
    if conf.l3agent.backend == "eventlet" and not patched:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_PATCH_FIRST: "1"})

    from l3agent.agent import service

    return service.run(conf, argv)
