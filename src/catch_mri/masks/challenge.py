"""The BraTS challenge's healthy hole: a rotated tumour shape, far from the case's own tumour."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import distance

from catch_mri.core.errors import InputError
from catch_mri.core.seeds import derive_seed
from catch_mri.core.volume import Mask
from catch_mri.masks.bank import Component
from catch_mri.masks.case_masks import CaseMasks
from catch_mri.masks.placement import PlacementConstraints, draw_voxels
from catch_mri.masks.shapes import flip_randomly

MAX_ATTEMPTS = 2000
# A small bank's window may hold only shapes that never fit, so later attempts use the whole bank.
# With the paper's bank, no logged draw needed more than 150.
WINDOW_ATTEMPTS = 200
CHALLENGE_SEED = 2023


def draw_supplied_mask(
    case_masks: CaseMasks, bank: Sequence[Component], seed: int = CHALLENGE_SEED
) -> Mask:
    """Draw a case's m_h. As in the challenge, `bank` is unsorted, so the window ignores size."""
    rng = np.random.default_rng(derive_seed("supplied-mask-v1", seed, case_masks.id))
    return place_tumour_shape(case_masks, bank, rng)


def select_rank_window(bank: Sequence[Component], tumour_fraction: float) -> Sequence[Component]:
    """Return the tenth of `bank` around the rank opposite to that of `tumour_fraction`."""
    count = len(bank)
    opposite_rank = count - sum(component.brain_fraction < tumour_fraction for component in bank)
    low, high = (
        max(0, int(opposite_rank - 0.05 * count)),
        min(count - 1, int(opposite_rank + 0.05 * count)),
    )
    return bank[low : max(high, low + 1)]


def place_tumour_shape(
    case_masks: CaseMasks, bank: Sequence[Component], rng: np.random.Generator
) -> Mask:
    """Redraw centre and shape until a hole is accepted."""
    constraints, centres = PlacementConstraints(case_masks), case_masks.centres.unpack_crop()
    window = select_rank_window(bank, case_masks.tumour_fraction)
    if centres.any():
        pairs = draw_voxels(centres, 2 * MAX_ATTEMPTS, rng) + case_masks.centres.start
        for attempt, pair in enumerate(pairs.reshape(MAX_ATTEMPTS, 2, 3)):
            candidates = window if attempt < WINDOW_ATTEMPTS else bank
            shape = flip_randomly(candidates[int(rng.integers(len(candidates)))].shape, rng)
            for axes in ((0, 1), (1, 2)):
                shape = rotate_mask(shape, rng.uniform(0, 360), axes)
            centre = _select_farther_centre(pair, case_masks.lesion_surface)
            if (mask := constraints.place_shape(shape, centre)) is not None:
                return mask
    raise InputError(
        f"Case {case_masks.id} has no room for a healthy hole: none of {MAX_ATTEMPTS} shapes "
        "fitted inside its brain and outside the margin of its lesions."
    )


def rotate_mask(mask: Mask, degrees: float, axes: tuple[int, int]) -> Mask:
    """Equal to `ndimage.rotate` with order 0, but faster: only one plane of indices is rotated."""
    planes = np.moveaxis(mask, axes, (0, 1))
    height, width, depth = planes.shape
    indices = np.arange(1, height * width + 1).reshape(height, width)
    rows = np.concatenate([np.zeros((1, depth), bool), planes.reshape(-1, depth)])
    return np.moveaxis(rows[ndimage.rotate(indices, degrees, order=0)], (0, 1), axes)


def _select_farther_centre(pair: NDArray[np.intp], surface: NDArray[np.int16]) -> NDArray[np.intp]:
    if not len(surface):
        return pair[0]
    return pair[distance.cdist(pair, surface).min(axis=1).argmax()]
