"""The system's libnftables, through ctypes."""

import ctypes
import functools
import re
import subprocess
import sys
import threading

from l3agent.errors import DataplaneError

_HANDLES = 1 << 3
_JSON, _NUMERIC_PROTOCOL, _NUMERIC_PRIORITY, _NUMERIC_SYMBOL = 1 << 4, 1 << 7, 1 << 8, 1 << 9

# The library has global state, so its calls take turns. A long one is made in a process of its own.
_lock = threading.Lock()
# Such a process takes tens of megabytes, and a core that small routers need.
_one_apart = threading.Lock()
_LONG_SCRIPT, _LONG_TIMEOUT, _REJECTED = 100_000, 600, 3


class Rejected(DataplaneError):
    """nftables did not carry out a transaction. Nothing of it was applied."""


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libnftables.so.1")
    except OSError as error:
        raise DataplaneError(f"cannot load libnftables ({error})", "install the nftables package") from None
    context = ctypes.c_void_p
    for name, result, arguments in (
        ("nft_ctx_new", context, [ctypes.c_uint32]),
        ("nft_ctx_free", None, [context]),
        ("nft_ctx_buffer_output", ctypes.c_int, [context]),
        ("nft_ctx_buffer_error", ctypes.c_int, [context]),
        ("nft_ctx_get_output_buffer", ctypes.c_char_p, [context]),
        ("nft_ctx_get_error_buffer", ctypes.c_char_p, [context]),
        ("nft_ctx_output_set_flags", None, [context, ctypes.c_uint]),
        ("nft_run_cmd_from_buffer", ctypes.c_int, [context, ctypes.c_char_p]),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _run_apart(commands: str, flags: int) -> bytes:
    command = [sys.executable, "-P", "-m", __name__, str(flags)]
    try:
        with _one_apart:
            done = subprocess.run(
                command, input=commands.encode(), capture_output=True, timeout=_LONG_TIMEOUT
            )
    except subprocess.TimeoutExpired:
        raise DataplaneError(f"nftables did not finish within {_LONG_TIMEOUT} s") from None
    if done.returncode == _REJECTED:
        raise Rejected(done.stdout.decode())
    if done.returncode:
        raise DataplaneError(f"the process for a large nftables table ended with status {done.returncode}")
    return done.stdout


class Context:
    """Works on the namespace in which it was made, and keeps that alive until it is closed."""

    def __init__(self) -> None:
        self._library = _library()
        with _lock:
            self._context = self._library.nft_ctx_new(0)
            self._library.nft_ctx_buffer_output(self._context)
            self._library.nft_ctx_buffer_error(self._context)

    def _run(self, commands: str, flags: int) -> bytes:
        with _lock:
            self._library.nft_ctx_output_set_flags(self._context, flags)
            failed = self._library.nft_run_cmd_from_buffer(self._context, commands.encode())
            output: bytes = self._library.nft_ctx_get_output_buffer(self._context)
            errors: bytes = self._library.nft_ctx_get_error_buffer(self._context)
        if failed:
            # The command that it quotes is often not the one that the kernel refused.
            reason = errors.decode(errors="replace").strip().partition("\n")[0].rpartition("Error: ")[2]
            raise Rejected(f"nftables: {reason}")
        return output

    def apply(self, commands: str) -> None:
        """One transaction."""
        (_run_apart if len(commands) > _LONG_SCRIPT else self._run)(commands, 0)

    def list(self, what: str, *, large: bool = False) -> bytes:
        flags = _JSON | _NUMERIC_PROTOCOL | _NUMERIC_PRIORITY | _NUMERIC_SYMBOL
        return (_run_apart if large else self._run)(f"list {what}", flags)

    def version(self) -> str:
        """The library's version, from a listing. Ask in an empty namespace, where none can crash it."""
        found = re.search(rb'"version": "([^"]+)"', self.list("tables"))
        if found is None:
            raise DataplaneError("libnftables was built without JSON")
        return found[1].decode()

    def list_as_text(self, what: str, *, large: bool = False) -> str:
        """List something as `nft --handle list` prints it."""
        return (_run_apart if large else self._run)(f"list {what}", _HANDLES).decode(errors="replace")

    def close(self) -> None:
        with _lock:
            self._library.nft_ctx_free(self._context)


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(Context()._run(sys.stdin.read(), int(sys.argv[1])))
    except Rejected as rejection:
        sys.stdout.buffer.write(str(rejection).encode())
        sys.exit(_REJECTED)
