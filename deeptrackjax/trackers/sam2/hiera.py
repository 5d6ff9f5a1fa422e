"""SAM 2.1's image encoder: Hiera (Ryali and others, 2023) with a feature pyramid."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from deeptrackjax.trackers.sam2.config import MASK_STRIDE, Architecture
from deeptrackjax.trackers.sam2.layers import (
    EMBEDDING_INIT,
    Maps,
    Mlp,
    compute_attention,
    gelu,
    make_layer_norm,
)

BICUBIC_COEFFICIENT = -0.75  # Of Keys's kernel, as in PyTorch. `jax.image` uses -0.5.


class Features(NamedTuple):
    """An image's feature maps at strides of 4, 8 and 16 pixels."""

    fine: Maps
    middle: Maps
    coarse: Maps


class ImageEncoder(nn.Module):
    """Computes the features of a normalized square image."""

    architecture: Architecture

    @nn.compact
    def __call__(self, image: Float[Array, "size size 3"]) -> Features:
        levels = Hiera(self.architecture, name="backbone")(image)
        top, coarse, middle, fine = (
            nn.Dense(self.architecture.width, name=f"neck.convs.{i}")(level)
            for i, level in enumerate(reversed(levels))
        )
        return Features(fine, middle, coarse + top.repeat(2, axis=0).repeat(2, axis=1))


class Hiera(nn.Module):
    """Returns the output of each stage."""

    architecture: Architecture

    @nn.compact
    def __call__(self, image: Float[Array, "size size 3"]) -> list[Maps]:
        stages = self.architecture.stages
        x = nn.Conv(stages[0].width, (7, 7), MASK_STRIDE, 3, name="patch_embed.projection")(image)
        x += self._embed_positions(len(x))
        levels, index, window_size = [], 0, stages[0].window_size
        for stage in stages:
            for _ in range(stage.block_count):
                attention_size = len(x) if index in self.architecture.global_blocks else window_size
                x = Block(stage.width, stage.head_count, attention_size, name=f"blocks.{index}")(x)
                # A stage's first block, which pools, has the previous stage's window size.
                index, window_size = index + 1, stage.window_size
            levels.append(x)
        return levels

    def _embed_positions(self, size: int) -> Maps:
        _, width, _, window_size = self.architecture.stages[0]
        background = self.param("pos_embed", EMBEDDING_INIT, (1, width, *self.architecture.position_grid))[0]
        window = self.param("pos_embed_window", EMBEDDING_INIT, (1, width, window_size, window_size))[0]
        rows, columns = (_make_bicubic_matrix(size, cells) for cells in background.shape[1:])
        tiled = jnp.tile(window.transpose(1, 2, 0), (size // window_size, size // window_size, 1))
        return jnp.einsum("yh,xw,chw->yxc", rows, columns, background) + tiled


class Block(nn.Module):
    """A transformer block. If it widens its input, it also halves the resolution."""

    width: int
    head_count: int
    window_size: int

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        normalized, should_pool = make_layer_norm("layer_norm1")(x), x.shape[-1] != self.width
        if should_pool:
            x = _apply_max_pool(nn.Dense(self.width, name="proj")(normalized))
        x += nn.Dense(self.width, name="attn.proj")(self._apply_window_attention(normalized, should_pool))
        mlp = Mlp(4 * self.width, self.width, activation=gelu, name="mlp")
        return x + mlp(make_layer_norm("layer_norm2")(x))

    def _apply_window_attention(self, x: Maps, should_pool: bool) -> Maps:
        projection, size = nn.Dense(3 * self.width, name="attn.qkv"), len(x)
        projected, count = projection(x), -(-size // self.window_size)  # `count` windows per side.
        if padding := count * self.window_size - size:
            # The reference pads the input with zeros. Padding the projection with its bias is cheaper.
            bias = projection(jnp.zeros(x.shape[-1]))
            projected = jnp.pad(projected - bias, [(0, padding), (0, padding), (0, 0)]) + bias
        queries, keys, values = jnp.split(projected, 3, axis=-1)
        if should_pool:
            queries, size = _apply_max_pool(queries), size // 2

        def partition_windows(maps: Maps) -> Float[Array, "count count heads cells d"]:
            window_size = len(maps) // count
            maps = maps.reshape(count, window_size, count, window_size, self.head_count, -1)
            return maps.transpose(0, 2, 4, 1, 3, 5).reshape(count, count, self.head_count, window_size**2, -1)

        output = compute_attention(*map(partition_windows, (queries, keys, values)))
        window_size = len(queries) // count
        output = output.reshape(count, count, self.head_count, window_size, window_size, -1)
        return output.transpose(0, 3, 1, 4, 2, 5).reshape(queries.shape)[:size, :size]


def _apply_max_pool(x: Maps) -> Maps:
    rows = jnp.maximum(x[0::2], x[1::2])
    return jnp.maximum(rows[:, 0::2], rows[:, 1::2])


def _make_bicubic_matrix(output_size: int, input_size: int) -> Float[np.ndarray, "output_size input_size"]:
    """Returns the matrix of bicubic upsampling along one axis, with edge padding."""
    taps, a = np.arange(-2, input_size + 2), BICUBIC_COEFFICIENT
    d = np.abs((np.arange(output_size)[:, None] + 0.5) * input_size / output_size - 0.5 - taps)
    weights = np.select([d < 1, d < 2], [(a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d - 1) * (d - 2) ** 2])
    return (weights @ np.eye(input_size)[taps.clip(0, input_size - 1)]).astype(np.float32)
