"""The small network: a plain U-Net that corrects a smooth fill, guided by the mirror image.

It has no normalisation layers, so a voxel's result does not depend on the window's size.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from catch_mri.core.config import GuidedUNetConfig
from catch_mri.core.volume import compute_bounding_box
from catch_mri.imaging.filters import average_pool, interpolate_holes
from catch_mri.imaging.haar import merge_cells, split_cells
from catch_mri.models.base import (
    Context,
    Network,
    Prediction,
    ScaleShift,
    TimeEmbedding,
    zero_parameters,
)
from catch_mri.models.diffusion import get_signal_and_noise_levels
from catch_mri.models.encoding import encode_wavelet
from catch_mri.models.winograd import WinogradConvolution

TIME_WIDTH = 16
INPUT_CHANNELS = 32
RESIDUAL_SDS = (0.2, 0.1, 0.1, 0.04, 0.1, 0.04, 0.04, 0.025)  # of each band around the smooth fill
TYPICAL_LOG_ERROR = -2.5
TYPICAL_TISSUE_LLL = 0.4  # a typical LLL coefficient of brain


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = WinogradConvolution(width, width)
        self.second = zero_parameters(WinogradConvolution(width, width))
        self.time = zero_parameters(ScaleShift(4 * TIME_WIDTH, width))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        hidden = self.time.modulate(self.first(F.silu(x)), embedding)
        return self.second(F.silu(hidden, inplace=not self.training)).add_(x)


class Stage(nn.ModuleList):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__(Block(width) for _ in range(blocks))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        for block in self:
            x = block(x, embedding)
        return x


class GuidedUNet(Network):
    ignores_pure_noise = True

    def __init__(self, config: GuidedUNetConfig) -> None:
        super().__init__()
        widths, levels = config.widths, list(zip(config.widths, config.blocks, strict=True))
        self.time = TimeEmbedding(TIME_WIDTH)
        self.stem = WinogradConvolution(INPUT_CHANNELS, widths[0])
        self.encoder = nn.ModuleList(Stage(*level) for level in levels)
        self.decoder = nn.ModuleList(Stage(*level) for level in levels[:-1])
        self.down = nn.ModuleList(nn.Conv3d(a, b, 2, stride=2) for a, b in pairwise(widths))
        self.up = nn.ModuleList(nn.Conv3d(b, 8 * a, 1) for a, b in pairwise(widths))
        self.head = zero_parameters(WinogradConvolution(widths[0], 16))

    def build_condition(self, context: Context) -> Tensor:
        """Eight bands of the smooth fill, then the network's fixed inputs.

        The gains make anatomy, which is faint, stand out against the masks. It is learned sooner.
        """
        assert context.mirror is not None
        smooth = interpolate_holes(context.voided, ~context.unknown)
        contralateral, valid, position = context.mirror.split([1, 1, 3], dim=1)
        level, unknown = average_pool(smooth), context.unknown.float()
        bands, cover = encode_wavelet(smooth), average_pool(unknown)
        channels = [
            bands,
            cover,
            3 * (bands[:, :1] - TYPICAL_TISSUE_LLL),
            8 * bands[:, 1:],
            0.5 * split_cells(unknown),
            2 * (2 * contralateral - 1) * valid,
            8 * (contralateral - level) * valid,
            valid,
            position,
            torch.ones_like(cover),  # tells the window's edge from its inside
        ]
        return _concatenate_channels(channels)

    def forward(self, noisy: Tensor, condition: Tensor, t: Tensor) -> Prediction:
        smooth, fixed, in_hole = condition[:, :8], condition[:, 8:], condition[:, 8:9] > 0
        # The Wiener estimate of the correction. It vanishes at t = T, where z_t holds no signal.
        signal, noise = get_signal_and_noise_levels(t)
        prior = noisy.new_tensor(RESIDUAL_SDS).reshape(8, 1, 1, 1)
        trust = prior**2 / (prior**2 + (noise / signal) ** 2)
        evidence = (noisy / signal - smooth) * in_hole
        gain = trust.sqrt() / prior * signal  # unit variance at low noise, then fading

        embedding = self.time(t)
        x = self.stem(_concatenate_channels([fixed, evidence * gain]))
        x, skips = self.run_block(self.encoder[0], x, embedding), []
        for level, down in enumerate(self.down, start=1):
            skips.append(x)
            x = self.run_block(self.encoder[level], down(x), embedding)
        region, coarse_region = self._find_output_regions(in_hole)
        for level in reversed(range(len(self.up))):
            skip = skips.pop()
            if level == 0:
                skip, x = skip[region], x[coarse_region]
            x = skip + merge_cells(self.up[level](x))
            x = self.run_block(self.decoder[level], x, embedding)

        output = smooth.new_zeros(len(x), *smooth.shape[2:], 16).movedim(-1, 1)
        output[region] = self.head(F.silu(x))
        correction, log_error = output.chunk(2, dim=1)
        clean = smooth + trust * evidence + (1 - trust).sqrt() * prior[0] * correction
        return Prediction(clean, merge_cells(log_error) + TYPICAL_LOG_ERROR)

    def _find_output_regions(self, in_hole: Tensor) -> tuple[Any, Any]:
        """The cells on which the holes' prediction depends, in the two finest decoder levels."""
        if self.training or not (self.decoder and in_hole.is_cpu and in_hole.any()):
            return ..., ...
        convolution_count = 2 * len(list(self.decoder[0].children())) + 1
        box = compute_bounding_box(in_hole.any(0)[0].numpy(), convolution_count)
        coarse = [slice(side.start // 2, -(-side.stop // 2)) for side in box]
        return (..., *(slice(2 * side.start, 2 * side.stop) for side in coarse)), (..., *coarse)


def _concatenate_channels(tensors: list[Tensor]) -> Tensor:
    """The result is channels-last, whatever the layouts of `tensors`."""
    return torch.cat([tensor.movedim(1, -1) for tensor in tensors], -1).movedim(-1, 1)
