"""Device selection, mixed precision and compilation."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import current_thread, main_thread
from typing import Any

import torch

from catch_mri.core.errors import ConfigError

# Values of ONEDNN_MAX_CPU_ISA under which oneDNN only emulates bf16 convolutions.
ISAS_WITHOUT_BF16 = {"SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI"}


def choose_device(name: str = "auto", thread_count: int | None = None) -> torch.device:
    """`auto` takes a usable CUDA GPU if there is one; under torchrun, each process its own."""
    if thread_count:
        torch.set_num_threads(thread_count)
    if name not in ("auto", "cpu", "cuda", "mps"):
        raise ConfigError(f"Unknown device {name!r}. Choose auto, cpu, cuda or mps.")
    if name in ("auto", "cuda") and torch.cuda.is_available():
        index = int(os.environ.get("LOCAL_RANK") or 0) % torch.cuda.device_count()
        if _has_kernels(index):
            torch.cuda.set_device(index)  # so that queries of the current device describe it
            return torch.device("cuda", index)
        if name == "cuda":
            raise ConfigError(
                f"This PyTorch build has no kernels for the {torch.cuda.get_device_name(index)}. "
                "Install one that has, or use --device cpu."
            )
    name = "cpu" if name == "auto" else name
    if not getattr(torch, name).is_available():
        raise ConfigError(f"PyTorch finds no {name} device here. Use --device cpu.")
    return torch.device(name)


def _has_kernels(index: int) -> bool:
    """Machine code runs on later minor versions of its architecture, and PTX on all later ones."""
    if torch.version.hip:
        return True
    capability = torch.cuda.get_device_capability(index)
    for architecture in torch.cuda.get_arch_list():
        kind, _, number = architecture.partition("_")
        version = divmod(int(number.rstrip("af")), 10)
        if version <= capability and (kind == "compute" or version[0] == capability[0]):
            return True
    return False


def run_inference_tasks[T](tasks: Sequence[Callable[[], T]], device: torch.device) -> list[T]:
    """On a CPU, give each task its share of the threads: fewer of them then wait at barriers."""
    thread_count = torch.get_num_threads()
    # A caller with threads of its own would race for torch's global thread count.
    if device.type != "cpu" or thread_count % len(tasks) or current_thread() is not main_thread():
        return [task() for task in tasks]

    def run_task(task: Callable[[], T]) -> T:
        torch.get_num_threads()  # initialises this thread, which would otherwise reset its count
        torch.set_num_threads(thread_count // len(tasks))
        with torch.inference_mode():
            return task()

    try:
        with ThreadPoolExecutor(len(tasks)) as pool:
            return list(pool.map(run_task, tasks))
    finally:
        torch.set_num_threads(thread_count)  # it is also the default of later threads


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type}, {torch.get_num_threads()} threads"


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capped = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in ISAS_WITHOUT_BF16
    return (
        device.type == "cpu"
        and not capped
        and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    )


def uses_bf16(device: torch.device, precision: str) -> bool:
    return precision == "bf16" or (precision == "auto" and has_fast_bf16(device))


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bf16(device, precision))


def copy_to_device(value: Any, device: torch.device) -> Any:
    """`value` is a tensor, None, or a named tuple of such values."""
    if isinstance(value, tuple):
        return type(value)(*(copy_to_device(field, device) for field in value))
    return value if value is None else value.to(device, non_blocking=device.type == "cuda")


@cache
def compile_for_cuda(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Compiling needs a C++ compiler on other devices, and gains little there."""
    return torch.compile(function, dynamic=False) if device.type == "cuda" else function
