"""The acceptance rule for a hole's position, shared by every policy and the challenge."""

import numpy as np
from numpy.typing import NDArray

from catch_mri.core.volume import Mask
from catch_mri.masks.case_masks import CaseMasks
from catch_mri.masks.morphology import paste_crop

MIN_FRACTION_IN_BRAIN = 0.75
ATTEMPTS_PER_SHAPE = 64


class PlacementConstraints:
    """A case's masks, unpacked for the duration of one draw."""

    def __init__(self, case_masks: CaseMasks) -> None:
        self.brain = case_masks.brain.unpack()
        self.forbidden = case_masks.forbidden.unpack()

    def place_shape(self, shape: Mask, centre: NDArray[np.intp]) -> Mask | None:
        """Return the hole on the case's grid, or None if `centre` violates a constraint."""
        start = centre - np.array(shape.shape) // 2
        stop = start + shape.shape
        if (start < 0).any() or (stop > self.brain.shape).any():
            return None
        box = tuple(map(slice, start, stop))
        if (self.forbidden[box] & shape).any():
            return None
        volume = np.count_nonzero(shape)
        if not volume or np.count_nonzero(self.brain[box] & shape) < MIN_FRACTION_IN_BRAIN * volume:
            return None
        return paste_crop(shape, box, self.brain.shape)

    def place_randomly(self, shape: Mask, rng: np.random.Generator) -> Mask | None:
        """Try centres drawn uniformly from the brain voxels at which the shape's box fits."""
        first_centre = np.array(shape.shape) // 2
        extent = np.maximum(np.subtract(self.brain.shape, shape.shape) + 1, 0)
        candidates = self.brain[tuple(map(slice, first_centre, first_centre + extent))]
        if not candidates.any():
            return None
        for centre in draw_voxels(candidates, ATTEMPTS_PER_SHAPE, rng) + first_centre:
            if (mask := self.place_shape(shape, centre)) is not None:
                return mask
        return None


def draw_voxels(mask: Mask, count: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """Return the (count, 3) indices of voxels drawn uniformly from a non-empty `mask`."""
    return np.column_stack(np.unravel_index(rng.choice(np.flatnonzero(mask), count), mask.shape))
