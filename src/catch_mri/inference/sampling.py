"""The mean fill and seeded samples of one window."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from catch_mri.core.config import TIMESTEPS, Sampling
from catch_mri.core.devices import autocast, run_inference_tasks
from catch_mri.core.errors import InputError
from catch_mri.imaging.geometry import Window
from catch_mri.imaging.haar import flip_bands
from catch_mri.inference.conditioning import ConditioningBuilder
from catch_mri.models.base import Context
from catch_mri.models.diffusion import plan_timesteps, run_reverse_diffusion
from catch_mri.models.encoding import decode_wavelet, encode_wavelet
from catch_mri.models.weights import Model


class Estimate(NamedTuple):
    unit: Tensor  # (1, 1, X, Y, Z)
    uncertainty: Tensor | None  # the network's own SD


def denoise(model: Model, noisy: Tensor, condition: Tensor, t: int) -> Estimate:
    with autocast(model.device, model.config.precision):
        clean, log_error = model.network(noisy, condition, torch.tensor([t]).to(model.device))
    if not clean.sum().isfinite():
        raise InputError("The network's output is not finite; its weights are damaged.")
    laplace_sd = None if log_error is None else math.sqrt(2) * log_error.exp()
    return Estimate(decode_wavelet(clean), laplace_sd)


def predict_mean(
    model: Model,
    conditioning: ConditioningBuilder,
    window: Window,
    sampling: Sampling,
    noise: Tensor | None = None,
) -> Estimate:
    """The prediction at t = T. Pure noise carries no signal, so it is the mean of all fills."""
    context, shift = conditioning.build_context(window, sampling.halo), sampling.flip_shift
    if noise is None:
        noise = context.voided.new_zeros(1, 8, *(side // 2 for side in window.shape))

    def predict_unflipped() -> Estimate:
        return denoise(model, noise, model.network.build_condition(context), TIMESTEPS)

    def predict_flipped() -> Estimate:
        shifted = (
            conditioning.build_context(window.shift(shift), sampling.halo) if shift else context
        )
        condition = model.network.build_condition(shifted.flip())
        return denoise(model, flip_bands(noise), condition, TIMESTEPS)

    if sampling.flip:
        tasks = predict_unflipped, predict_flipped
        (mean, uncertainty), (flipped, _) = run_inference_tasks(tasks, model.device)
        shared = mean[..., shift:, shift:, shift:]
        x, y, z = shared.shape[-3:]
        shared.lerp_(flipped.flip(-3)[..., :x, :y, :z], 0.5)
    else:
        mean, uncertainty = predict_unflipped()
    mean = mean.clamp(0, conditioning.scan.scale.clip_max)
    return Estimate(composite_window(mean, context), uncertainty)


def sample_fill(
    model: Model,
    conditioning: ConditioningBuilder,
    window: Window,
    sampling: Sampling,
    seed: int,
    start: Estimate | None,
) -> Tensor:
    """One trajectory's unit intensities. `start` replaces its prediction at t = T."""
    if start is not None and sampling.steps == 1:
        return start.unit
    generator = torch.Generator().manual_seed(seed)  # on the CPU, so that all devices agree
    shape = (1, 8, *(side // 2 for side in window.shape))

    def draw_noise() -> Tensor:
        return sampling.temperature * torch.randn(shape, generator=generator).to(model.device)

    context = conditioning.build_context(window)
    condition = halo_condition = model.network.build_condition(context)
    if sampling.halo:
        halo_condition = model.network.build_condition(
            conditioning.build_context(window, sampling.halo)
        )

    def predict_clean(noisy: Tensor, t: int) -> Tensor:
        estimate = denoise(
            model, noisy, halo_condition if t >= sampling.halo_until else condition, t
        )
        # The paper's `clip_denoised`.
        return encode_wavelet(estimate.unit.clamp(0, conditioning.scan.scale.clip_max))

    noisy = draw_noise()
    first = encode_wavelet(
        (start or predict_mean(model, conditioning, window, sampling, noisy)).unit
    )
    timesteps = plan_timesteps(sampling)
    clean = run_reverse_diffusion(
        predict_clean, noisy, first, draw_noise, timesteps, sampling.sampler
    )
    return composite_window(decode_wavelet(clean), context)


def composite_window(unit: Tensor, context: Context) -> Tensor:
    """Resampling reads past the mask, where the scan is right and the network is not."""
    return torch.where(context.unknown, unit, context.voided)
