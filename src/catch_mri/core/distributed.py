"""Ranks, process groups and collective operations under torchrun."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist

from catch_mri.core.progress import track_progress

# The default would end a process that waits for one long fill.
PROCESS_GROUP_TIMEOUT = timedelta(days=7)
TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR")


def get_rank() -> int:
    return int(os.environ["RANK"]) if get_world_size() > 1 else 0


def get_world_size() -> int:
    """1 outside torchrun: a stray WORLD_SIZE must not make a process skip jobs."""
    return int(os.environ["WORLD_SIZE"]) if all(map(os.environ.get, TORCHRUN_VARIABLES)) else 1


def get_rank_shard[T](jobs: Sequence[T]) -> Sequence[T]:
    """This process's jobs under torchrun; all of them otherwise."""
    return jobs[get_rank() :: get_world_size()]


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """Join torchrun's other processes, unless alone or already joined."""
    if get_world_size() == 1 or dist.is_initialized():
        yield
        return
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", timeout=PROCESS_GROUP_TIMEOUT
    )
    try:
        yield
        # gloo's threads need the interpreter to drop their last tensors, and abort the process
        # if it has begun to exit. A barrier holds no tensor; the pause lets them finish.
        dist.barrier()
        time.sleep(0.3)
    finally:
        dist.destroy_process_group()


def gather_objects[T](local_value: T) -> list[T]:
    """Wait for every process of the group, and return each one's value in order of rank."""
    if not dist.is_initialized():
        return [local_value]
    values = [local_value] * get_world_size()
    dist.all_gather_object(values, local_value)
    return values


def barrier() -> None:
    gather_objects(None)


def map_distributed[J, R](
    function: Callable[[J], R], jobs: Sequence[J], description: str
) -> list[R]:
    shard, world_size = get_rank_shard(jobs), get_world_size()
    local_jobs = shard if get_rank() else track_progress(shard, description)
    results = gather_objects([function(job) for job in local_jobs])
    return [results[index % world_size][index // world_size] for index in range(len(jobs))]


def run_on_rank_zero[R](function: Callable[[], R]) -> R:
    """The other processes wait, and receive the result."""
    return cast(R, gather_objects(None if get_rank() else function())[0])
