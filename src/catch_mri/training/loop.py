"""The training loop: one code path for any device and any number of processes."""

import copy
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from catch_mri.core.config import Config
from catch_mri.core.devices import describe_device
from catch_mri.core.distributed import barrier, get_rank, get_world_size, join_process_group
from catch_mri.core.errors import CatchError, ConfigError, OutputError
from catch_mri.core.seeds import derive_seed
from catch_mri.io.brats import Case
from catch_mri.models.networks import build_network
from catch_mri.models.weights import Model, load_model, move_to_device, save_model
from catch_mri.training.cases import (
    check_hold_out,
    check_packed_cases,
    fingerprint_cases,
    remove_held_out,
)
from catch_mri.training.data_loading import StepBatches, load_batches
from catch_mri.training.optimisers import build_optimisers
from catch_mri.training.run import RunDirectory, TrainingState
from catch_mri.training.step import accumulate_gradients, apply_optimiser_step

LOG_INTERVAL = 50


def train_model(
    config: Config,
    cases: Sequence[Case],
    output_directory: Path,
    device: torch.device,
    init: Path | None = None,
) -> RunDirectory:
    """Train in `output_directory`, or resume its checkpoint. A finished run returns at once."""
    settings, run = config.training, RunDirectory(output_directory)
    if not run.checkpoint.exists():
        check_hold_out(cases, settings)
    cases = remove_held_out(cases, settings)
    check_packed_cases(cases, settings)
    _validate_run(config, run)
    state, model = _initialise_state(config, cases, device, init)
    if run.checkpoint.exists():
        state.load(run.checkpoint)
    if state.progress < 1:
        batches = load_batches(cases, model, settings, state.steps_done)
        with join_process_group(device):
            barrier()  # every process has read the checkpoint before the first one writes it
            if get_rank() == 0:
                state.save(run.checkpoint)
            _run_steps(state, model, batches, run)
            barrier()
    return run


def _validate_run(config: Config, run: RunDirectory) -> None:
    settings, stride = config.training, config.model.network.stride
    if settings.batch % get_world_size():
        raise ConfigError(
            f"`training.batch` must be a multiple of the {get_world_size()} processes."
        )
    for key in ("size", "large_size") if settings.crops else ():
        if (getattr(settings.crops, key) or 0) % stride:
            raise ConfigError(
                f"`training.crops.{key}` must be a multiple of {stride} for this network."
            )
    if run.weights.exists() and not run.checkpoint.exists():
        raise OutputError(f"{run.weights} exists, without a checkpoint. Choose a new directory.")


def _initialise_state(
    config: Config, cases: Sequence[Case], device: torch.device, init: Path | None
) -> tuple[TrainingState, Model]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.training.seed)
        network = move_to_device(build_network(config.model.network), device)
    history = []
    if init is not None:
        start = load_model(init, device)
        if start.config.network != config.model.network:
            raise ConfigError(f"{init} holds another network than `model.network` describes.")
        network.load_state_dict(start.network.state_dict())
        history = start.history
    network.activation_checkpointing = config.training.activation_checkpointing
    torch.backends.cudnn.benchmark = config.training.crops is not None  # few shapes
    ema = copy.deepcopy(network).requires_grad_(False)
    optimisers = build_optimisers(network, config.training)
    state = TrainingState(
        config,
        [case.id for case in cases],
        network,
        ema,
        optimisers,
        history,
        fingerprint_cases(cases),
    )
    return state, Model(network, config.model)


def _run_steps(
    state: TrainingState, model: Model, batches: Iterator[StepBatches], run: RunDirectory
) -> None:
    settings, process_count = state.config.training, get_world_size()
    network = DistributedDataParallel(model.network) if process_count > 1 else model.network
    losses: list[Tensor] = []
    bar = Progress(console=Console(stderr=True), disable=get_rank() > 0, speed_estimate_period=300)
    with bar:
        task = bar.add_task("Training", total=1, completed=state.progress)  # type: ignore[arg-type]
        logged_seconds, waiting_seconds, clock = state.seconds, 0.0, time.perf_counter()
        while state.progress < 1:
            step, start = state.steps_done, time.perf_counter()
            step_batches = next(batches)
            waiting_seconds += time.perf_counter() - start
            torch.manual_seed(derive_seed("dropout", settings.seed, step, get_rank()))
            losses.append(accumulate_gradients(network, step_batches, settings))
            rate = apply_optimiser_step(state)

            # All processes share one clock, so that they stop at the same step.
            previous_clock, clock = clock, time.perf_counter()
            state.seconds += _average_over_processes(clock - previous_clock, model.device)
            saving = state.progress == 1 or (step > 0 and step % settings.save_every == 0)
            if not saving and step % LOG_INTERVAL:
                continue  # reading the loss would wait for the device
            loss = _average_over_processes(torch.stack(losses).mean().item(), model.device)
            if not math.isfinite(loss):
                raise CatchError(f"The loss is not finite at step {step}. Lower the learning rate.")
            state.metrics.append(
                {
                    "step": step,
                    "seconds": round(state.seconds, 1),
                    "loss": round(loss, 6),
                    "rate_factor": round(rate, 4),
                    "share_waiting": round(waiting_seconds / (state.seconds - logged_seconds), 3),
                }
            )
            losses, logged_seconds, waiting_seconds = [], state.seconds, 0.0
            if get_rank() == 0:
                run.write_metrics(state.metrics)
                if saving:
                    _save_run(state, model, run, step)
            bar.update(task, completed=state.progress, description=f"Step {step}, loss {loss:.4f}")


def _average_over_processes(value: float, device: torch.device) -> float:
    if get_world_size() == 1:
        return value
    total = torch.tensor(value, device=device)
    dist.all_reduce(total)
    return total.item() / get_world_size()


def _save_run(state: TrainingState, model: Model, run: RunDirectory, step: int) -> None:
    settings = state.config.training
    record = {
        "settings": msgspec.to_builtins(settings),
        "cases": len(state.cases),
        "steps": state.steps_done,
        "minutes": round(state.seconds / 60, 1),
        "hardware": f"{get_world_size()} × {describe_device(model.device)}",
    }
    averaged = Model(state.ema, model.config, [*state.history, record])
    dtype = torch.float16 if settings.half_weights else torch.float32
    # A kill between these writes must not leave a checkpoint whose weights are missing.
    if settings.keep_snapshots:
        save_model(averaged, run.get_snapshot_path(step), dtype)
    save_model(averaged, run.weights, dtype)
    state.save(run.checkpoint)
