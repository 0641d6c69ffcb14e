"""The paper's Fig. 2: each policy's example holes, hole volumes and shape families."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from catch_mri.core.volume import Mask, Voxels
from catch_mri.evaluation.page import serialize_png, use_figure_style
from catch_mri.masks.shapes import FAMILY_PROBABILITIES
from catch_mri.study.slices import compute_display_range, draw_outline, draw_slice, zoom_to_mask

CAPTION = (
    "The first epoch's holes. (a) One case: hole in cyan, dilated tumour in dashed orange. "
    "(b) Median, quartiles and 10th to 90th percentile. (c) The weighted mixture's families."
)
FAMILY_COLOURS = {
    "tumour": "#56b4e9",
    "blob": "#e69f00",
    "ellipsoid": "#009e73",
    "supplied": "#999999",
}


@dataclass(frozen=True, slots=True)
class HoleRecord:
    policy: str
    case: str
    slot: int
    family: str
    volume: int
    share_of_brain: float


@dataclass(frozen=True, slots=True)
class MaskFigureData:
    """One case in RAS order, with titled holes."""

    scan: Voxels
    unhealthy: Mask
    masks: Mapping[str, Mask]


@use_figure_style()
def plot_mask_audit(figure_data: MaskFigureData, draws: Sequence[HoleRecord]) -> bytes:
    figure = Figure(figsize=(10, 4.8))
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=[1.1, 1]).flat
    top.suptitle("(a) Holes in one case")
    display_range = compute_display_range(figure_data.scan)
    foreground = figure_data.scan.max(axis=2) > 0
    panels = top.subplots(1, len(figure_data.masks))
    for axes, (title, mask) in zip(panels, figure_data.masks.items(), strict=True):
        slice_index = mask.sum(axis=(0, 1)).argmax()
        draw_slice(axes, figure_data.scan[..., slice_index], display_range)
        draw_outline(axes, mask[..., slice_index], "cyan")
        draw_outline(axes, figure_data.unhealthy[..., slice_index], "orange", "dashed")
        zoom_to_mask(axes, foreground, 6)
        axes.set_title(title)
    volume_axes, family_axes = bottom.subplots(1, 2)
    _plot_volumes(volume_axes, draws)
    _plot_families(family_axes, Counter(draw.family for draw in draws if draw.policy == "weighted"))
    return serialize_png(figure)


def _plot_volumes(axes: Axes, draws: Sequence[HoleRecord]) -> None:
    labels = []
    for row, policy in enumerate(dict.fromkeys(draw.policy for draw in draws)):
        percent = [100 * draw.share_of_brain for draw in draws if draw.policy == policy]
        p10, p25, median, p75, p90 = np.percentile(percent, [10, 25, 50, 75, 90])
        axes.hlines([row, row], [p10, p25], [p90, p75], "#0072b2", linewidths=[1.2, 8])
        axes.plot(median, row, "o", color="white", markeredgecolor="black")
        labels.append(f"{policy}\nn = {len(percent)}, median {median:.1f}%")
    axes.set(title="(b) Hole volume", xlabel="% of the brain", xscale="log")
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _plot_families(axes: Axes, counts: Counter[str]) -> None:
    target = {str(family): probability for family, probability in FAMILY_PROBABILITIES.items()}
    left = np.zeros(2)
    for family, colour in FAMILY_COLOURS.items():
        widths = 100 * np.array([counts[family] / counts.total(), target.get(family, 0)])
        label = f"{'fallback' if family == 'supplied' else family} ({counts[family]})"
        bars = axes.barh(["observed", "target"], widths, left=left, color=colour, label=label)
        texts = [f"{width:.0f}" if width >= 2 else "" for width in widths]
        axes.bar_label(bars, texts, label_type="center")
        left += widths
    axes.set(title="(c) Families of the mixture", xlabel="% of draws", xlim=(0, 100))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
