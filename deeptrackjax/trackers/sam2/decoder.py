"""SAM 2.1's prompt encoder and mask decoder."""

import enum
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from deeptrackjax.trackers.sam2.config import Architecture
from deeptrackjax.trackers.sam2.hiera import Features
from deeptrackjax.trackers.sam2.layers import (
    EMBEDDING_INIT,
    TRANSFORMER_EPSILON,
    Maps,
    Mlp,
    Tokens,
    compute_attention,
    gelu,
    make_layer_norm,
)

MASK_COUNT = 4
LAYER_COUNT = 2


class PointLabel(enum.IntEnum):
    """The meaning of a point in a prompt."""

    OUTSIDE = 0
    INSIDE = 1
    TOP_LEFT = 2
    BOTTOM_RIGHT = 3


class MaskPredictions(NamedTuple):
    """Candidate masks. The first is trained for unambiguous prompts, and the rest for ambiguous ones."""

    logits: Float[Array, "masks size size"]
    predicted_iou: Float[Array, " masks"]  # Of each mask with the target.
    tokens: Tokens  # Each mask's output token, from which its object pointer is computed.
    object_score: Float[Array, ""]  # The logit that the target is in the image.


class PromptEmbeddings(NamedTuple):
    """The decoder's inputs besides the image."""

    tokens: Tokens
    positions: Tokens  # The position encoding of each cell of the image.
    no_mask: Float[Array, "1 channels"]  # Added to each cell, since there is no mask prompt.


class PromptEncoder(nn.Module):
    """Encodes points, in fractions of the image's side, and a grid of side `size` by Fourier features."""

    width: int

    @nn.compact
    def __call__(
        self, points: Float[Array, "n 2"], labels: tuple[PointLabel, ...], size: int
    ) -> PromptEmbeddings:
        frequencies = self.param(
            "shared_embedding.positional_embedding", EMBEDDING_INIT, (2, self.width // 2)
        )
        label_embeddings = self.param("point_embed.weight", EMBEDDING_INIT, (len(PointLabel), self.width))
        padding = self.param("not_a_point_embed.weight", EMBEDDING_INIT, (1, self.width))
        no_mask = self.param("no_mask_embed.weight", EMBEDDING_INIT, (1, self.width))

        def encode_positions(positions: Array) -> Tokens:
            angles = 2 * np.pi * jnp.matmul(2 * positions - 1, frequencies, precision="highest")
            return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)

        # The model was trained with a padding token after the points, and a second if there are no points.
        tokens = encode_positions(points) + label_embeddings[np.array(labels)] if labels else padding
        cell_centers = (jnp.indices((size, size))[::-1].reshape(2, -1).T + 0.5) / size
        return PromptEmbeddings(jnp.concatenate([tokens, padding]), encode_positions(cell_centers), no_mask)


class MaskDecoder(nn.Module):
    """Predicts candidate masks from an image's features and a prompt."""

    architecture: Architecture

    @nn.compact
    def __call__(self, features: Features, prompt: PromptEmbeddings) -> MaskPredictions:
        width = self.architecture.width
        token_counts = {"obj_score_token": 1, "iou_token": 1, "mask_tokens": MASK_COUNT}
        output_tokens = [
            self.param(f"{name}.weight", EMBEDDING_INIT, (count, width))
            for name, count in token_counts.items()
        ]
        tokens, cells = TwoWayTransformer(self.architecture, name="transformer")(
            jnp.concatenate([*output_tokens, prompt.tokens]),
            features.coarse.reshape(-1, width) + prompt.no_mask,
            prompt.positions,
        )
        maps = self._upsample_maps("upscale_conv1", cells.reshape(features.coarse.shape), width // 4)
        maps += nn.Dense(width // 4, name="conv_s1")(features.middle)
        maps = gelu(make_layer_norm("upscale_layer_norm")(maps))
        maps = self._upsample_maps("upscale_conv2", maps, width // 8)
        maps = gelu(maps + nn.Dense(width // 8, name="conv_s0")(features.fine))

        mask_tokens = tokens[2 : 2 + MASK_COUNT]
        kernels = [
            Mlp(width, width // 8, 3, name=f"output_hypernetworks_mlps.{i}")(token)
            for i, token in enumerate(mask_tokens)
        ]
        return MaskPredictions(
            logits=jnp.einsum("kc,yxc->kyx", jnp.stack(kernels), maps),
            predicted_iou=jax.nn.sigmoid(Mlp(width, MASK_COUNT, 3, name="iou_prediction_head")(tokens[1])),
            tokens=mask_tokens,
            object_score=Mlp(width, 1, 3, name="pred_obj_score_head")(tokens[0])[0],
        )

    def _upsample_maps(self, name: str, x: Maps, width: int) -> Maps:
        """Applies a 2x2 transposed convolution at stride 2, as one matrix product."""
        kernel = self.param(f"{name}.weight", EMBEDDING_INIT, (x.shape[-1], width, 2, 2))
        bias = self.param(f"{name}.bias", nn.initializers.zeros, (width,))
        return jnp.einsum("yxc,cdij->yixjd", x, kernel).reshape(2 * len(x), -1, width) + bias


class TwoWayTransformer(nn.Module):
    """Alternates attention from the tokens to the image's cells, and from the cells to the tokens."""

    architecture: Architecture

    @nn.compact
    def __call__(self, queries: Tokens, cells: Tokens, positions: Tokens) -> tuple[Tokens, Tokens]:
        width, head_count = self.architecture.width, self.architecture.decoder_head_count
        tokens = queries
        for index in range(LAYER_COUNT):
            prefix = f"layers.{index}"
            self_attention = Attention(width, head_count, name=f"{prefix}.self_attn")
            token_to_image = Attention(width // 2, head_count, name=f"{prefix}.cross_attn_token_to_image")
            image_to_token = Attention(width // 2, head_count, name=f"{prefix}.cross_attn_image_to_token")
            mlp = Mlp(self.architecture.decoder_hidden_width, width, name=f"{prefix}.mlp")
            norms = [make_layer_norm(f"{prefix}.layer_norm{i}", TRANSFORMER_EPSILON) for i in (1, 2, 3, 4)]
            if index == 0:
                tokens = norms[0](self_attention(queries, queries, queries))
            else:
                tokens = norms[0](tokens + self_attention(tokens + queries, tokens + queries, tokens))
            tokens = norms[1](tokens + token_to_image(tokens + queries, cells + positions, cells))
            tokens = norms[2](tokens + mlp(tokens))
            cells = norms[3](cells + image_to_token(cells + positions, tokens + queries, tokens))
        final_attention = Attention(width // 2, head_count, name="final_attn_token_to_image")
        tokens += final_attention(tokens + queries, cells + positions, cells)
        return make_layer_norm("layer_norm_final_attn", TRANSFORMER_EPSILON)(tokens), cells


class Attention(nn.Module):
    """Multi-head attention, with `width` channels over all heads."""

    width: int
    head_count: int

    @nn.compact
    def __call__(self, queries: Tokens, keys: Tokens, values: Tokens) -> Tokens:
        projected = [
            nn.Dense(self.width, name=f"{name}_proj")(x).reshape(len(x), self.head_count, -1).swapaxes(0, 1)
            for name, x in (("q", queries), ("k", keys), ("v", values))
        ]
        output = compute_attention(*projected).swapaxes(0, 1).reshape(-1, self.width)
        return nn.Dense(queries.shape[-1], name="o_proj")(output)
