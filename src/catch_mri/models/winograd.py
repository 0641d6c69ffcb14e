"""A 3×3×3 convolution with under half the multiplications, for processors without bf16.

It is Winograd's F(m, 3) along the first axis (Lavin and Gray, 2016), and oneDNN's 2D convolution
along the others. Transforming more axes costs as much in memory traffic as it saves in arithmetic.
"""

from functools import cache
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from catch_mri.models.base import Convolution

INTERPOLATION_POINTS = (1, -1, 0, 2, -2, 0.5, -0.5)  # a bias at 1 reaches every output plane
TILE_SIZES = (4, 6)  # m: the output planes that one tile of m + 2 input planes gives
MIN_CELL_COUNT = 1000  # below this, transforming the kernel takes longer than it saves
SLAB_ELEMENT_COUNT = 3_000_000  # larger buffers leave the cache, and malloc does not reuse them


class Transforms(NamedTuple):
    input: Tensor  # (m + 2, m + 2)
    kernel: Tensor  # (m + 2, 3)
    output: Tensor  # (m, m + 2)


class WinogradConvolution(Convolution):
    def convolve_with_onednn(self, x: Tensor) -> Tensor:
        depth, height, width = x.shape[2:]
        if torch.is_grad_enabled() or len(x) > 1 or depth * height * width < MIN_CELL_COUNT:
            return super().convolve_with_onednn(x)
        tile_size = min(TILE_SIZES, key=lambda size: -(-depth // size) * (size + 2))
        transforms = _build_transforms(tile_size)
        kernels = transforms.kernel @ self.weight.permute(2, 0, 3, 4, 1).flatten(1)
        kernels = kernels.unflatten(1, (-1, 3, 3, self.in_channels)).movedim(-1, 2)
        planes, starts = x[0].movedim(0, -1).flatten(1), range(0, depth, tile_size)
        tiles_per_slab = max(SLAB_ELEMENT_COUNT // (len(kernels) * planes.shape[1]), 1)
        output = x.new_empty(len(starts), tile_size, height * width * self.out_channels)
        slabs = batched(starts, tiles_per_slab, strict=False)
        for slab, target in zip(slabs, output.split(tiles_per_slab), strict=True):
            tiles = _transform_input(transforms.input, planes, slab)
            products = self._convolve_tiles(tiles.unflatten(2, (height, width, -1)), kernels)
            torch.bmm(transforms.output.expand(len(slab), -1, -1), products, out=target)
        return output.view(1, -1, height, width, self.out_channels)[:, :depth].movedim(-1, 1)

    def _convolve_tiles(self, tiles: Tensor, kernels: Tensor) -> Tensor:
        """(m + 2, tiles, Y, Z, C) to (tiles, m + 2, Y·Z·C'). Each point has its own kernel."""
        ones = [1, 1]
        is_square = self.in_channels == self.out_channels
        products = tiles if is_square else tiles.new_empty(*tiles.shape[:-1], self.out_channels)
        for point, kernel in enumerate(kernels):
            bias = None if point else self.bias
            planes = tiles[point].movedim(-1, 1)
            product = torch.mkldnn_convolution(planes, kernel, bias, ones, ones, ones, 1)
            products[point] = product.movedim(1, -1)
        return products.flatten(2).transpose(0, 1)


def _transform_input(transform: Tensor, planes: Tensor, starts: tuple[int, ...]) -> Tensor:
    """The tiles (m + 2, tiles, Y·Z·C) whose outputs begin at `starts`, with zero padding."""
    tiles = planes.new_empty(len(transform), len(starts), planes.shape[1])
    for index, start in enumerate(starts):
        source = planes[max(start - 1, 0) : start - 1 + len(transform)]
        columns = transform.narrow(1, int(start == 0), len(source))
        torch.mm(columns, source, out=tiles[:, index])
    return tiles


@cache
def _build_transforms(tile_size: int) -> Transforms:
    """The Toom-Cook construction, with infinity as the last point."""

    def evaluate_polynomials(coefficient_count: int) -> np.ndarray:
        finite = np.vander(INTERPOLATION_POINTS[: tile_size + 1], coefficient_count, True)
        return np.vstack([finite, np.eye(coefficient_count)[-1]])

    interpolation = np.linalg.inv(evaluate_polynomials(tile_size + 2))
    matrices = interpolation.T, evaluate_polynomials(3), evaluate_polynomials(tile_size).T
    return Transforms(*(torch.from_numpy(matrix).float().contiguous() for matrix in matrices))
