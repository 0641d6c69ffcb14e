"""One scan's fill, for every model: conform, predict the mean, sample, restore, composite."""

from dataclasses import dataclass

import numpy as np
import torch

from catch_mri.core.config import Sampling, override_settings
from catch_mri.core.seeds import derive_noise_seed
from catch_mri.core.volume import Box, Mask, Volume, Voxels, allocate_sparse_like, composite_volumes
from catch_mri.imaging.conform import conform_volume
from catch_mri.imaging.geometry import Window, plan_windows, to_ras
from catch_mri.inference.conditioning import ConditioningBuilder
from catch_mri.inference.donors import transplant_anatomy
from catch_mri.inference.outline import find_masked_foreground, seal_outline
from catch_mri.inference.restoring import Restorer
from catch_mri.inference.rim_correction import correct_rims
from catch_mri.inference.sampling import predict_mean, sample_fill
from catch_mri.models.weights import Model


@dataclass(frozen=True, slots=True)
class Fill:
    voxels: Voxels  # the scan, changed in the mask alone
    uncertainty: Voxels | None  # an SD in the scan's units; 0 outside the mask
    mean: Voxels | None = None  # the mean fill, if the network has one; valid in the mask alone


@dataclass(frozen=True, slots=True)
class WindowSamples:
    """Every trajectory's result in one box (RAS) of the mask, in the scan's units."""

    box: Box
    patches: list[Voxels]
    mean: Voxels | None
    predicted_sd: Voxels | None

    def compute_uncertainty(self, sample_count: int | None) -> Voxels | None:
        if self.predicted_sd is None and len(patches := self.patches[:sample_count]) > 1:
            return np.std(patches, axis=0, ddof=1)
        return self.predicted_sd


@dataclass(frozen=True, slots=True)
class EnsembleSamples:
    """A scan's trajectories, kept apart so that any first few can be aggregated."""

    scan: Volume
    mask: Mask
    windows: list[WindowSamples]

    def aggregate_samples(self, method: str, sample_count: int | None = None) -> Fill:
        observed = self.scan.voxels
        patches = [self._aggregate_window(w, method, sample_count) for w in self.windows]
        voxels = self._paste_patches(patches, observed.copy(order="K"))
        deviations = [window.compute_uncertainty(sample_count) for window in self.windows]
        uncertainty = None
        if deviations[0] is not None:
            uncertainty = self._paste_patches(
                deviations, allocate_sparse_like(observed, np.float32)
            )
        means = [window.mean for window in self.windows]
        if means[0] is None:
            return Fill(voxels, uncertainty)
        if means[0] is patches[0]:
            return Fill(voxels, uncertainty, voxels)
        return Fill(
            voxels,
            uncertainty,
            self._paste_patches(means, allocate_sparse_like(observed, observed.dtype)),
        )

    def _aggregate_window(self, window: WindowSamples, method: str, count: int | None) -> Voxels:
        patches = window.patches[:count]
        if len(patches) == 1:
            return patches[0]
        if method != "medoid":
            return np.mean(patches, axis=0) if method == "mean" else np.median(patches, axis=0)
        # Averaging would blur the anatomy; the most typical sample keeps it and lowers the error.
        mask = to_ras(self.mask, self.scan.affine)[window.box]
        average = np.mean(patches, axis=0) if window.mean is None else window.mean
        return min(patches, key=lambda patch: np.square(patch - average)[mask].sum())

    def _paste_patches(self, patches: list, target: Voxels) -> Voxels:
        ras_target, ras_mask = (to_ras(array, self.scan.affine) for array in (target, self.mask))
        for window, patch in zip(self.windows, patches, strict=True):
            box = window.box
            ras_target[box] = composite_volumes(ras_target[box], patch, ras_mask[box])
        return target


def inpaint_volume(
    scan: Volume,
    mask: Mask,
    model: Model,
    sampling: Sampling,
    case_id: str = "",
    guide: Volume | None = None,
) -> Fill:
    """Fill a non-empty `mask`. `guide` is on the scan's grid, and `case_id` enters the seed."""
    samples = sample_ensemble(scan, mask, model, sampling, case_id, guide=guide)
    return samples.aggregate_samples(sampling.aggregate)


@torch.inference_mode()
def sample_ensemble(
    scan: Volume,
    mask: Mask,
    model: Model,
    sampling: Sampling,
    case_id: str = "",
    *,
    guide: Volume | None = None,
) -> EnsembleSamples:
    config, ras_mask = model.config, to_ras(mask, scan.affine)
    conformed = conform_volume(scan, mask, config, model.device)
    geometry = override_settings(config.geometry, margin=config.geometry.margin + sampling.halo)
    windows = plan_windows(ras_mask, conformed.grid, geometry, config.network.stride)
    masked_foreground = find_masked_foreground(scan, mask, conformed.scale)
    seal_outline(conformed, masked_foreground)
    conformed_guide = None
    if guide is not None and model.network.uses_guide:
        conformed_guide = conform_volume(guide, np.zeros_like(mask), config, model.device)
    if sampling.hide_rims:
        conditioning = correct_rims(conformed, model, conformed_guide)
    else:
        conditioning = ConditioningBuilder.from_scan(conformed, config, conformed_guide)
    seeds = [derive_noise_seed(sampling.seed, case_id, i) for i in range(sampling.sample_count)]
    restorer = Restorer(scan, ras_mask, masked_foreground, conformed.grid, conformed.scale)
    samples = [
        _sample_window(model, conditioning, window, box, sampling, seeds, restorer)
        for box, window in windows
    ]
    return EnsembleSamples(scan, mask, samples)


def _sample_window(
    model: Model,
    conditioning: ConditioningBuilder,
    window: Window,
    box: Box,
    sampling: Sampling,
    seeds: list[int],
    restorer: Restorer,
) -> WindowSamples:
    start = mean = predicted_sd = None
    if model.network.ignores_pure_noise:
        start = predict_mean(model, conditioning, window, sampling)
        mean = restorer.restore_fill(start.unit[0, 0], window, box)
        if start.uncertainty is not None:
            uncertainty = start.uncertainty[0, 0]
            predicted_sd = restorer.restore_uncertainty(uncertainty, window, box)
            if sampling.graft:
                anatomy = transplant_anatomy(conditioning, window, start.unit[0, 0], uncertainty)
                start = start._replace(unit=anatomy[None, None])
        if sampling.is_mean:
            return WindowSamples(box, [mean], mean, predicted_sd)
    patches = []
    for seed in seeds:
        sample = sample_fill(model, conditioning, window, sampling, seed, start)
        noise_seed = seed + 1 if sampling.match_noise else None
        patches.append(restorer.restore_fill(sample[0, 0], window, box, noise_seed))
    return WindowSamples(box, patches, mean, predicted_sd)
