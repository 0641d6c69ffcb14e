"""Settings for a process that runs nothing but `catch`. The Python API leaves its host alone."""

import atexit
import ctypes
import gc
import os
import platform
import signal
import sys

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


def configure_process() -> None:
    # A scheduler's SIGTERM removes partial files, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Spinning threads make a fill several times slower when other processes share the cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    gc.set_threshold(100_000)  # frequent collections slow the import of torch by a quarter
    atexit.register(_skip_final_collection)
    if platform.libc_ver()[0] == "glibc":
        # Any thread reuses freed tensors, which saves page faults.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 << 20)
        mallopt(M_TRIM_THRESHOLD, 64 << 20)
        mallopt(M_ARENA_MAX, 1)


def _skip_final_collection() -> None:
    """Collecting torch's objects takes 0.3 s. Triton reports any that remain as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()
