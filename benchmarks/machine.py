"""Names the machine that a figure comes from, and prepares it for timing."""

import ctypes
import os
import re
from importlib import metadata
from pathlib import Path
from typing import Any

#: From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def machine_facts() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": model[1].strip() if model else "unknown CPU",
        "threads": len(os.sched_getaffinity(0)),
        "jax": metadata.version("jax"),
        "hlofuse": metadata.version("hlofuse"),
    }


def describe_machine() -> str:
    return "{cpu}, threads: {threads}; jax {jax}, hlofuse {hlofuse}".format_map(machine_facts())


def keep_freed_memory() -> None:
    """Stops malloc from handing memory back, so that no timed call waits for fresh pages.

    Faulting a large result in takes longer than most kernels do, and would hide them on both sides.
    Call this before XLA starts its threads, which would each get an arena that does hand memory back.
    """
    mallopt = ctypes.CDLL(None).mallopt
    settings = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: (1 << 31) - 1, _M_ARENA_MAX: 1}
    if not all(mallopt(option, value) for option, value in settings.items()):
        raise OSError("mallopt refused a setting, so the times would include page faults")
