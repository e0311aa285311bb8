"""Settings of the interpreter and the allocator, for the agent's two processes."""

import contextlib
import ctypes
import gc
import importlib
import sys

_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None)


def import_without_eventlet(*modules: str) -> None:
    """Import modules that would load eventlet, at 12 MB, only to learn that nothing is patched."""
    if "eventlet" not in sys.modules:
        sys.modules["eventlet"] = None  # type: ignore[assignment]
        for module in modules:
            # A release that needs it gets it when the module is next imported.
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        del sys.modules["eventlet"]


def tune() -> None:
    """Tune the collector, the threads and the allocator. Call it once all is imported."""
    # A full collection would otherwise go through all that was imported, in the middle of a batch.
    gc.freeze()
    # A busy thread would otherwise hold up each step of an urgent one for 5 ms.
    sys.setswitchinterval(0.0005)
    # Threads take turns anyway, and glibc would keep free memory for each.
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def return_free_memory() -> None:
    """Left alone, Python lets garbage grow to a quarter of its objects, and glibc keeps most freed pages."""
    gc.collect()
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
