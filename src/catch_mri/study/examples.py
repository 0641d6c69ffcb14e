"""The paper's Fig. 4: fills beside the ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from catch_mri.core.volume import Mask, Voxels
from catch_mri.evaluation.page import ReportFigure, serialize_png, use_figure_style
from catch_mri.study.slices import compute_display_range, draw_outline, draw_slice, zoom_to_mask

TITLES = (
    "Voided",
    "Prediction",
    "Observed",
    "Prediction, zoom",
    "Observed, zoom",
    "Absolute error",
)
CAPTION = (
    "The filled mask is outlined in cyan, and its scored, healthy part in dashed yellow. "
    "Error is on the evaluator's scale, up to its 99th percentile in these slices."
)


@dataclass(frozen=True, slots=True)
class ExampleVolumes:
    """Volumes in RAS order."""

    label: str
    voided: Voxels
    prediction: Voxels
    observed: Voxels
    error: Voxels
    mask: Mask
    healthy: Mask


def choose_slice(mask: Mask, healthy: Mask) -> int:
    """Return the slice with the highest m_h / m, among those with 90% of m_h's largest area."""
    areas = healthy.sum(axis=(0, 1))
    slice_indices = np.flatnonzero(areas >= 0.9 * areas.max())
    return int(
        slice_indices[(areas[slice_indices] / mask.sum(axis=(0, 1))[slice_indices]).argmax()]
    )


@use_figure_style()
def plot_examples(examples: Sequence[ExampleVolumes], name: str) -> ReportFigure:
    slice_indices = [choose_slice(example.mask, example.healthy) for example in examples]
    errors = [
        np.where(example.healthy[..., slice_index], example.error[..., slice_index], np.nan)
        for example, slice_index in zip(examples, slice_indices, strict=True)
    ]
    max_error = float(np.nanpercentile(np.concatenate(errors, axis=None), 99))
    figure = Figure(figsize=(12, 1.9 * len(examples) + 0.2))
    grid = figure.subplots(len(examples), len(TITLES), squeeze=False)
    for row, example, slice_index, error in zip(grid, examples, slice_indices, errors, strict=True):
        mask, healthy = example.mask[..., slice_index], example.healthy[..., slice_index]
        display_range = compute_display_range(example.voided)
        foreground = (example.observed[..., slice_index] > 0) | mask
        compared = (example.prediction, example.observed)
        for axes, volume in zip(row, (example.voided, *compared, *compared), strict=False):
            draw_slice(axes, volume[..., slice_index], display_range)
            draw_outline(axes, mask, "cyan")
            draw_outline(axes, healthy, "yellow", "dashed")
        draw_slice(row[-1], error, (0, max_error), "magma")
        for column, axes in enumerate(row):
            zoom_to_mask(axes, foreground if column < 3 else healthy, 6)
        row[0].set_ylabel(example.label, fontsize=7)
    for axes, title in zip(grid[0], TITLES, strict=True):
        axes.set_title(title)
    figure.colorbar(grid[0, -1].images[0], ax=grid[:, -1], extend="max", aspect=40)
    return ReportFigure(name, CAPTION, serialize_png(figure))
