"""Draw three planes through a lesion. Pillow takes milliseconds where matplotlib takes seconds."""

import io
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from catch_mri.core.volume import Mask, Volume, compute_bounding_box
from catch_mri.inference.engine import Fill
from catch_mri.qc.brain import Brain, find_central_voxel
from catch_mri.qc.page import list_messages
from catch_mri.qc.results import Checks, ReviewCase
from catch_mri.qc.slices import MAX_SD

TILE_SIZE = 300  # pixels
LINE_HEIGHT = 24
FONT = ImageFont.load_default(15)
OUTLINE_COLOUR = np.array([0, 220, 255])
SD_COLOURS = np.array([[40, 10, 90], [150, 35, 110], [240, 110, 30], [255, 250, 170]])
# The axis that each plane cuts, and the letters at its left and right edges.
PLANES = ((2, "LR"), (1, "LR"), (0, "PA"))


@dataclass(frozen=True, slots=True)
class SlicePlane:
    """One plane of a scan's own voxels, cropped to the head and drawn at true proportions."""

    index: tuple[int | slice, ...]  # into the volume in RAS order
    size: tuple[int, int]  # pixels
    letters: str

    def resize(self, section: NDArray) -> NDArray[np.float32]:
        method = Image.Resampling.NEAREST if section.dtype == bool else Image.Resampling.BILINEAR
        picture = Image.fromarray(np.rot90(section).astype(np.float32, order="C"))
        return np.asarray(picture.resize(self.size, method))


class RowRenderer:
    """Draws any array on a scan's grid in the same three planes and grey window."""

    def __init__(
        self, scan: Volume, mask: Mask, checks: Checks | None, has_orientation: bool
    ) -> None:
        self.brain = Brain.from_scan(scan, mask)
        self.mask = self.brain.orient(mask)
        box = self.brain.head_box
        if checks and checks.lesions:
            centre = checks.lesions[0].centre
        elif mask.any():
            mask_box = compute_bounding_box(self.mask)
            offset = find_central_voxel(self.mask[mask_box])
            centre = [side.start + index for side, index in zip(mask_box, offset, strict=True)]
        else:
            centre = [(side.start + side.stop) // 2 for side in box]
        extent = self.brain.spacing * [side.stop - side.start for side in box]
        pixels = np.maximum(extent * (TILE_SIZE - 2 * LINE_HEIGHT) / extent.max(), 1).astype(int)
        self.planes = [
            SlicePlane(
                (*box[:axis], centre[axis], *box[axis + 1 :]),
                tuple(np.delete(pixels, axis).tolist()),
                letters if has_orientation else "??",
            )
            for axis, letters in PLANES
        ]

    def draw_row(
        self, title: str, voxels: NDArray, outline_opacity: float = 1.0, sd: NDArray | None = None
    ) -> Image.Image:
        """`sd` is drawn in colour inside the mask."""
        row = Image.new("RGB", (len(self.planes) * TILE_SIZE, TILE_SIZE))
        canvas = ImageDraw.Draw(row)
        for column, plane in enumerate(self.planes):
            section = self.brain.orient(voxels)[plane.index]
            if section.dtype == bool:
                grey = 255 * plane.resize(section)
            else:
                grey = plane.resize(self.brain.apply_window(section))
            pixels = np.repeat(grey[..., None], 3, axis=2)
            mask = plane.resize(self.mask[plane.index]) > 0
            if sd is not None:
                pixels *= 0.5
                values = plane.resize(self.brain.orient(sd)[plane.index])[mask]
                pixels[mask] = _map_colours(values / (MAX_SD * self.brain.unit))
            outline = _find_outline(mask)
            pixels[outline] += outline_opacity * (OUTLINE_COLOUR - pixels[outline])
            left = column * TILE_SIZE
            corner = (left + (TILE_SIZE - plane.size[0]) // 2, (TILE_SIZE - plane.size[1]) // 2)
            row.paste(Image.fromarray(pixels.astype(np.uint8)), corner)
            canvas.rectangle((left, 0, left + TILE_SIZE, TILE_SIZE), outline="#333")
            for letter, x in zip(plane.letters, (13, TILE_SIZE - 13), strict=True):
                canvas.text((left + x, TILE_SIZE // 2), letter, "gold", FONT, anchor="mm")
        canvas.text((6, 2), title, "white", FONT, stroke_width=2, stroke_fill="black")
        if sd is not None:
            _draw_colour_bar(row, MAX_SD * self.brain.unit)
        return row


def draw_comparison(
    volume: Volume,
    mask: Mask,
    fill: Fill,
    checks: Checks | None = None,
    *,
    has_orientation: bool = True,
) -> Image.Image:
    """Before, after and uncertainty, through the worst lesion of `checks`."""
    renderer = RowRenderer(volume, mask, checks, has_orientation)
    rows = [
        renderer.draw_row("Before", volume.voxels),
        renderer.draw_row("After", fill.voxels, 0.35),  # a faint outline leaves a seam visible
    ]
    if fill.uncertainty is not None and mask.any():
        rows.append(renderer.draw_row("Uncertainty (SD)", fill.voxels, 0, fill.uncertainty))
    return _stack_rows(rows)


def render_picture(
    case: ReviewCase,
    volume: Volume,
    mask: Mask,
    fill: Fill,
    *,
    mask_rule: str,
    has_orientation: bool = True,
) -> bytes:
    """A PNG of `draw_comparison` under a caption with the case's messages."""
    summary = f"Lesion {case.volume_ml or 0:.3g} ml ({mask_rule})"
    lines = [(case.name, "white"), (f"{summary}; verdict: {case.verdict}", "white")]
    for _, message in list_messages(case):
        lines += [(line, "orange") for line in textwrap.wrap(message, 110)]
    picture = draw_comparison(volume, mask, fill, case.checks, has_orientation=has_orientation)
    caption = Image.new("RGB", (picture.width, LINE_HEIGHT * len(lines) + 8), "#222")
    for index, (line, colour) in enumerate(lines):
        ImageDraw.Draw(caption).text((6, 6 + LINE_HEIGHT * index), line, colour, FONT)
    return _encode_png(_stack_rows([caption, picture]))


def render_planes(
    scan: Volume, mask: Mask, title: str, voxels: NDArray, *, has_orientation: bool = True
) -> bytes:
    """A PNG of three planes of `voxels` through `mask`. `scan` sets the grey window."""
    return _encode_png(RowRenderer(scan, mask, None, has_orientation).draw_row(title, voxels))


def _encode_png(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "png", compress_level=3)
    return buffer.getvalue()


def _find_outline(mask: Mask) -> Mask:
    """The pixels just outside `mask`, so that the outline hides no part of a small lesion."""
    padded = np.pad(mask, 1)
    return (padded[2:, 1:-1] | padded[:-2, 1:-1] | padded[1:-1, 2:] | padded[1:-1, :-2]) & ~mask


def _map_colours(fractions: NDArray) -> NDArray:
    stops = np.linspace(0, 1, len(SD_COLOURS))
    return np.stack([np.interp(fractions, stops, channel) for channel in SD_COLOURS.T], axis=-1)


def _draw_colour_bar(row: Image.Image, maximum: float) -> None:
    bar = _map_colours(np.tile(np.linspace(0, 1, 120), (10, 1))).astype(np.uint8)
    left = row.width - 200
    row.paste(Image.fromarray(bar), (left, 7))
    canvas = ImageDraw.Draw(row)
    canvas.text((left - 6, 2), "0", "white", FONT, anchor="ra")
    canvas.text((left + 126, 2), f"{maximum:.3g}", "white", FONT)


def _stack_rows(rows: Sequence[Image.Image]) -> Image.Image:
    return Image.fromarray(np.vstack([np.asarray(row) for row in rows]))
