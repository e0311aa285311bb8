"""`l3agent demo`: a DVR router with real traffic, in namespaces that end with it."""

import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from l3agent.cli.arguments import new_parser
from l3agent.errors import L3AgentError, one_line

_NEWNS, _NEWUSER, _NEWPID, _NEWNET = 0x20000, 0x10000000, 0x20000000, 0x40000000
_MS_REC, _MS_PRIVATE = 0x4000, 0x40000
_PR_SET_PDEATHSIG = 1
_TROUBLE = 2
_libc = ctypes.CDLL(None, use_errno=True)
_DESCRIPTION = """Build a DVR router in throwaway namespaces, and show what depends on each component.

It needs no server, broker or Open vSwitch, and no root where user namespaces are allowed.
Exit status: 0 as expected, 1 a probe was wrong, 2 trouble."""


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _unshare() -> None:
    uid, gid = os.geteuid(), os.getegid()
    try:
        # Root in a container may lack the right too.
        if _libc.unshare(_NEWNS | _NEWNET | _NEWPID):
            _check(_libc.unshare(_NEWUSER | _NEWNS | _NEWNET | _NEWPID))
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"0 {uid} 1")
            Path("/proc/self/gid_map").write_text(f"0 {gid} 1")
        _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None))
    except OSError as error:
        raise L3AgentError(
            f"cannot make namespaces ({error.strerror})", "run it as root, or allow user namespaces"
        ) from None


def _first_process(function: Callable[[], int]) -> NoReturn:
    status = _TROUBLE
    try:
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # Python itself may be installed below /run, so no more of it is hidden than must be.
        hidden = b"/run/netns" if os.path.isdir("/run/netns") else b"/run"
        _check(_libc.mount(b"demo", hidden, b"tmpfs", ctypes.c_ulong(0), None))
        status = function()
    except L3AgentError as error:
        print(f"l3agent demo: {one_line(error)}", file=sys.stderr)
    except (KeyboardInterrupt, BrokenPipeError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
        finally:
            os._exit(status)


def in_sandbox(function: Callable[[], int]) -> int:
    """Run a function in new namespaces. The process must have one thread, and can start no more."""
    _unshare()
    sys.stdout.flush()
    pid = os.fork()
    if not pid:
        _first_process(function)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _tell(*, on_a_fabric: bool) -> int:
    from l3agent.cli.demo import fabric, story

    return fabric.tell() if on_a_fabric else story.tell()


def main(argv: list[str]) -> int:
    parser = new_parser("demo", _DESCRIPTION, "l3agent demo", json=False, config=False)
    parser.add_argument(
        "--fabric",
        action="store_true",
        help="move a VM between two racks, with BGP in between (needs BIRD 2)",
    )
    arguments = parser.parse_args(argv)
    return in_sandbox(lambda: _tell(on_a_fabric=arguments.fabric))
