"""The `white` fill: normal-appearing white matter (NAWM) at the local intensity and noise.

Nothing here depends on the contrast. White matter is identified as the homogeneous tissue around
the lesions, and other tissue by its difference from that, of either sign.
"""

from collections.abc import Sequence

import numpy as np
import torch
from nibabel.affines import voxel_sizes
from numpy.typing import NDArray
from scipy import linalg

from catch_mri.core.config import Encoding
from catch_mri.core.volume import Mask, Volume, Voxels, composite_volumes, compute_bounding_box
from catch_mri.imaging.filters import apply_axis_matrices, build_gaussian_matrix
from catch_mri.imaging.intensity import measure_scale

Spacing = NDArray[np.floating]

CONTEXT_MM = 20
DENOISING_SIGMA_MM = 1.0
# Mean-shift iterations from global to local, as (spatial sigma in mm, intensity bandwidth).
# All intensity constants are fractions of the difference between white matter and air.
MEAN_SHIFT_SCHEDULE = ((60.0, 0.3), (20, 0.15), (15, 0.15), (10, 0.1), (8, 0.07), (6, 0.05))
REFINEMENT_SCHEDULE = ((2.5, 0.06), (2.5, 0.04))
HOMOGENEOUS_QUANTILE = 0.05  # of the local variance: the part that holds only noise
NOISE_HIGH_PASS_SIGMA_MM = 2.0
NOISE_AVERAGING_SIGMA_MM = 12
# A voxel is preserved where the mean fill differs from white matter by more than the first
# range, and by more than the second range's fraction of the observed difference.
PREDICTED_CONTRAST_RANGE = (0.04, 0.08)
PREDICTED_FRACTION_RANGE = (0.25, 0.7)


def fill_white_matter(
    volume: Volume, mask: Mask, mean_fill: Voxels, rng: np.random.Generator
) -> Voxels:
    """Return `volume.voxels` with NAWM in `mask`, except where it overlaps CSF or grey matter.

    `mean_fill` is the volume with the network's mean inside `mask`, which must not be empty.
    """
    spacing = voxel_sizes(volume.affine)
    box = compute_bounding_box(mask, margin=int(CONTEXT_MM / spacing.min()))
    scale, box_mask = measure_scale(volume.voxels, mask, Encoding(scale="robust")), mask[box]
    # A voxel that is voided or not finite has no value to preserve.
    observed = np.where(scale.to_unit(volume.voxels[box]) > 0, volume.voxels[box], mean_fill[box])
    normalised, predicted = (np.nan_to_num(scale.to_unit(v)) for v in (observed, mean_fill[box]))

    median = float(np.median(predicted[box_mask]))  # white matter or near it
    if median <= 0:  # the mask lies in the background
        return composite_volumes(volume.voxels, mean_fill, mask)
    normalised, predicted = normalised / median, predicted / median

    level, weights = _estimate_level(predicted, box_mask, spacing)
    white = level + _synthesise_noise(predicted, weights, spacing, rng)
    preserved = _compute_preserved_fraction(normalised / level - 1, predicted / level - 1)
    generated = preserved * observed + (1 - preserved) * scale.from_unit(median * white.clip(min=0))

    filled = volume.voxels.copy()
    filled[box] = composite_volumes(filled[box], generated, box_mask)
    return filled


def _estimate_level(voxels: Voxels, mask: Mask, spacing: Spacing) -> tuple[Voxels, Voxels]:
    """Return the smooth NAWM intensity, and each voxel's weight as a sample of NAWM.

    `voxels` holds the mean fill inside `mask`, with a median of 1 there.
    """
    denoised = _blur(voxels, DENOISING_SIGMA_MM / spacing)
    # Cortex is too thin to have a homogeneous interior, and so are lesion rims.
    variance = _blur((denoised - _blur(denoised, 2 / spacing)) ** 2, 1.5 / spacing)
    outside = _blur(mask, 1 / spacing) < 0.05
    candidates = outside & (np.abs(denoised - 1) < MEAN_SHIFT_SCHEDULE[0][1])
    if not candidates.any():
        return np.ones_like(voxels), np.zeros_like(voxels)
    reference = np.quantile(variance[candidates], HOMOGENEOUS_QUANTILE) + 1e-6
    # The cutoff is flat below, so as not to select low noise, and steep above, to exclude edges.
    prior = outside / (1 + (variance / (1.5 * reference)).clip(max=20) ** 6)

    level = np.ones_like(voxels)
    for sigma_mm, bandwidth in MEAN_SHIFT_SCHEDULE:
        level = _shift_mean(level, denoised, prior, sigma_mm / spacing, bandwidth)
    weights = prior * _compute_similarity(denoised, level, MEAN_SHIFT_SCHEDULE[-1][1])
    # Thin tracts such as the corpus callosum have their own intensity but no homogeneous interior.
    prior = (mask | outside).astype(np.float32)
    for sigma_mm, bandwidth in REFINEMENT_SCHEDULE:
        level = _shift_mean(level, voxels, prior, sigma_mm / spacing, bandwidth)
    return level, weights


def _shift_mean(
    level: Voxels, samples: Voxels, prior: Voxels, sigmas: Spacing, bandwidth: float
) -> Voxels:
    """Move `level` towards the nearest mode of the local distribution of `samples`."""
    weights = prior * _compute_similarity(samples, level, bandwidth)
    return level + _average_locally(samples - level, weights, sigmas, default=0)


def _compute_similarity(samples: Voxels, level: Voxels, bandwidth: float) -> Voxels:
    # The clip avoids denormal numbers, which slow the matrix products.
    return np.exp(-0.5 * ((samples / level - 1) / bandwidth).clip(-6, 6) ** 2)


def _synthesise_noise(
    voxels: Voxels, weights: Voxels, spacing: Spacing, rng: np.random.Generator
) -> Voxels:
    """Draw noise with the local SD of NAWM and its autocorrelation along each axis.

    Interpolated scans have correlated noise, beside which white noise would be visible.
    """
    residual = voxels - _average_locally(
        voxels, weights, NOISE_HIGH_PASS_SIGMA_MM / spacing, default=voxels
    )
    variance = float(np.average(residual**2, weights=weights + 1e-20))
    local_variance = _average_locally(
        residual**2, weights, NOISE_AVERAGING_SIGMA_MM / spacing, default=variance
    )
    matrices = [
        _build_colouring_matrix(size, _estimate_autocorrelation(residual, weights, axis))
        for axis, size in enumerate(voxels.shape)
    ]
    noise = _apply_matrices(rng.standard_normal(voxels.shape, dtype=np.float32), matrices)
    return np.sqrt(local_variance) * noise


def _estimate_autocorrelation(residual: Voxels, weights: Voxels, axis: int) -> float:
    """Return the weighted correlation of neighbours along `axis`, limited to [0, 0.95]."""
    residual, weights = residual.swapaxes(0, axis), weights.swapaxes(0, axis)
    first, second, pair_weights = residual[:-1], residual[1:], weights[:-1] * weights[1:]
    covariance = np.sum(pair_weights * first * second)
    variance = np.sum(pair_weights * (first**2 + second**2)) / 2
    return float(np.clip(covariance / variance, 0, 0.95)) if variance > 0 else 0.0


def _build_colouring_matrix(size: int, autocorrelation: float) -> torch.Tensor:
    """Return the square root of a Gaussian covariance with this lag-1 `autocorrelation`."""
    covariance = linalg.toeplitz(autocorrelation ** (np.arange(size) ** 2.0))
    eigenvalues, eigenvectors = linalg.eigh(covariance)
    return torch.from_numpy(eigenvectors * np.sqrt(eigenvalues.clip(min=0)) @ eigenvectors.T)


def _compute_preserved_fraction(observed: Voxels, predicted: Voxels) -> Voxels:
    """Return 1 where the scan and the mean fill agree that a voxel is not white matter.

    Both arguments are relative differences from NAWM. In a lesion only `observed` is large.
    """
    agreeing = predicted * np.sign(observed)
    fraction = agreeing / np.maximum(np.abs(observed), 1e-6)
    return np.interp(agreeing, PREDICTED_CONTRAST_RANGE, (0, 1)) * np.interp(
        fraction, PREDICTED_FRACTION_RANGE, (0, 1)
    )


def _average_locally(
    values: Voxels, weights: Voxels, sigmas: Spacing, default: Voxels | float
) -> Voxels:
    """Compute a normalised convolution that tends to `default` where `weights` vanish."""
    regulariser = 1e-3
    total = _blur(weights * values, sigmas) + regulariser * default
    return total / (_blur(weights, sigmas) + regulariser)


def _blur(voxels: Voxels | Mask, sigmas: Spacing) -> Voxels:
    """Apply a Gaussian as matrices, whose cost, unlike SciPy's, does not grow with `sigmas`."""
    return _apply_matrices(voxels, list(map(build_gaussian_matrix, voxels.shape, sigmas)))


def _apply_matrices(voxels: Voxels | Mask, matrices: Sequence[torch.Tensor]) -> Voxels:
    tensor = torch.from_numpy(np.ascontiguousarray(voxels, dtype=np.float32))
    return apply_axis_matrices(tensor, matrices).numpy()
