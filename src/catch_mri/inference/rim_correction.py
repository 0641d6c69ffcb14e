"""Replace a tightly masked lesion's rim by healthy tissue, in the network's input only.

A hidden rim cannot regrow its lesion, but it also hides where a ventricle's wall meets the mask.
So the rim is predicted first, and then corrected with what was observed.
"""

from dataclasses import replace

import torch
from torch import Tensor

from catch_mri.core.config import Sampling
from catch_mri.imaging.conform import Conformed
from catch_mri.imaging.geometry import Grid, plan_windows
from catch_mri.inference.border import hide_blended_borders
from catch_mri.inference.conditioning import ConditioningBuilder
from catch_mri.inference.rims import Rims, find_rims
from catch_mri.inference.sampling import predict_mean
from catch_mri.models.weights import Model


def correct_rims(scan: Conformed, model: Model, guide: Conformed | None) -> ConditioningBuilder:
    """Conditioning on `scan` with its rims corrected. Its contralateral view keeps them hidden."""
    if (rims := find_rims(scan.voided, scan.unknown)) is None:
        conditioning = ConditioningBuilder.from_scan(scan, model.config, guide)
    else:
        conditioning = _replace_rims(scan, rims, model, guide)
    hide_blended_borders(conditioning.scan)
    return conditioning


def _replace_rims(
    scan: Conformed, rims: Rims, model: Model, guide: Conformed | None
) -> ConditioningBuilder:
    region = torch.zeros_like(scan.unknown)
    region[rims.box] = rims.region
    hidden = replace(scan, voided=scan.voided * ~region, unknown=scan.unknown | region)
    conditioning = ConditioningBuilder.from_scan(hidden, model.config, guide)
    voided = hidden.voided.clone()
    voided[rims.box] += rims.correct_intensities(*_predict_rims(conditioning, model, region, rims))
    return replace(conditioning, scan=replace(scan, voided=voided))


def _predict_rims(
    conditioning: ConditioningBuilder, model: Model, region: Tensor, rims: Rims
) -> tuple[Tensor, Tensor]:
    shape, config = tuple(region.shape), model.config
    predicted, uncertainty = torch.zeros((2, *shape), device=region.device)
    for box, window in plan_windows(
        region.cpu().numpy(), Grid(shape, shape), config.geometry, config.network.stride
    ):
        estimate = predict_mean(model, conditioning, window, Sampling())
        predicted[box] = estimate.unit[0, 0][window.to_relative_box(box)]
        if estimate.uncertainty is not None:
            uncertainty[box] = estimate.uncertainty[0, 0][window.to_relative_box(box)]
    return predicted[rims.box], uncertainty[rims.box]
