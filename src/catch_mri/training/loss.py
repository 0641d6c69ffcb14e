"""The losses. Each gives one value per example, and none looks inside m_u."""

import torch
from torch import Tensor

from catch_mri.core.config import TIMESTEPS
from catch_mri.imaging.filters import (
    apply_axis_matrices,
    average_pool,
    build_gaussian_matrix,
    gaussian_blur,
)
from catch_mri.models.base import Prediction
from catch_mri.models.diffusion import get_signal_and_noise_levels
from catch_mri.models.encoding import decode_wavelet, encode_wavelet
from catch_mri.training.batch import TrainingBatch

MASK_WEIGHT = 10
MASK_BLUR_SIGMA = 2.0  # cells
MIN_TOTAL_WEIGHT = 200  # so that a sliver of a hole does not count as a whole example
ERROR_HEAD_WEIGHT = 0.02  # small, so that predicting its error does not distract the network
MIN_LOG_ERROR = -12.0  # nothing trains it outside the holes, where an overflow would give NaN


def compute_wavelet_loss(prediction: Prediction, example: TrainingBatch, t: Tensor) -> Tensor:
    """The paper's L = L_wav + 10·L_mask."""
    usable = average_pool(example.unhealthy.float()) == 0
    error = usable * (prediction.clean - encode_wavelet(example.target)).square().mean(
        1, keepdim=True
    )
    weight = usable * gaussian_blur((average_pool(example.healthy) > 0).float(), MASK_BLUR_SIGMA)
    return error.flatten(1).mean(dim=1) + MASK_WEIGHT * _compute_weighted_mean(error, weight)


def compute_image_loss(prediction: Prediction, example: TrainingBatch, t: Tensor) -> Tensor:
    """The mean fill's loss at every timestep."""
    return compute_hybrid_loss(prediction, example, torch.full_like(t, TIMESTEPS))


def compute_hybrid_loss(prediction: Prediction, example: TrainingBatch, t: Tensor) -> Tensor:
    """L1 + 12·L2 + (1 − SSIM) at t = T. Below, L2 over its typical value at that noise level.

    A Laplace likelihood trains the error head. Only the healthy holes count.
    """
    inside = example.healthy > 0
    fill, truth = decode_wavelet(prediction.clean) * inside, example.target * inside
    error = (fill - truth).abs()
    signal, noise = get_signal_and_noise_levels(t)
    sigma = noise / signal
    loss = torch.where(
        (t == TIMESTEPS).reshape(sigma.shape),
        error + 12 * error.square() + _compute_ssim_loss(fill, truth),
        25 * error.square() * (sigma + 1.1) / (sigma + 0.03),
    )
    if prediction.log_error is not None:
        log_error = prediction.log_error.clamp(min=MIN_LOG_ERROR)
        loss = loss + ERROR_HEAD_WEIGHT * (error.detach() * torch.exp(-log_error) + log_error)
    return _compute_weighted_mean(loss, example.healthy, MIN_TOTAL_WEIGHT)


LOSSES = {
    "wavelet": compute_wavelet_loss,
    "image": compute_image_loss,
    "hybrid": compute_hybrid_loss,
}


def _compute_ssim_loss(fill: Tensor, truth: Tensor) -> Tensor:
    """1 − SSIM in sagittal slices, as the challenge scores it, for a data range of 1."""
    window = [None, *(build_gaussian_matrix(size, 1.5, 5, fill.device) for size in fill.shape[-2:])]
    difference = fill - truth
    mean, true_mean, squares, gap = (
        apply_axis_matrices(volume, window)
        for volume in (fill, truth, fill.square() + truth.square(), difference.square())
    )
    means, bias = mean.square() + true_mean.square(), (mean - true_mean).square()
    luminance = 1 - bias / (means + 0.01**2)
    structure = 1 - (gap - bias) / ((squares - means).clamp(min=0) + 0.03**2)
    return 1 - luminance * structure


def _compute_weighted_mean(values: Tensor, weight: Tensor, min_total: float = 1e-30) -> Tensor:
    """Exactly 0 where an example has no weight at all."""
    return (values * weight).flatten(1).sum(dim=1) / weight.flatten(1).sum(dim=1).clamp(
        min=min_total
    )
