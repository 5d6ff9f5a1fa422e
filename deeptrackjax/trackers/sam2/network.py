"""The SAM 2.1 video model, and the conversion of Hugging Face's checkpoints to its variables."""

import math
from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import VariableDict
from jaxtyping import Array, Float

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.layers import IMAGENET_MEAN, IMAGENET_STD
from deeptrackjax.trackers.sam2.config import (
    MASK_STRIDE,
    MAX_MEMORIES,
    MAX_POINTERS,
    MAX_STRIDE,
    Architecture,
)
from deeptrackjax.trackers.sam2.decoder import MaskDecoder, MaskPredictions, PointLabel, PromptEncoder
from deeptrackjax.trackers.sam2.hiera import Features, ImageEncoder
from deeptrackjax.trackers.sam2.layers import EMBEDDING_INIT, Mlp, encode_grid_positions, encode_times
from deeptrackjax.trackers.sam2.memory import (
    MemoryAttention,
    MemoryBank,
    MemoryEncoder,
    MemoryEntry,
    MemoryInputs,
    init_bank,
)


class Sam(nn.Module):
    """SAM 2.1, for square images whose side is a multiple of 32. Modules have the checkpoint's names.

    Mask prompts, and memories of frames without the target, are not implemented.
    """

    architecture: Architecture

    def setup(self) -> None:
        width, memory_width = self.architecture.width, self.architecture.memory_width
        self.vision_encoder = ImageEncoder(self.architecture)
        self.prompt_encoder = PromptEncoder(width)
        self.mask_decoder = MaskDecoder(self.architecture)
        self.memory_encoder = MemoryEncoder(self.architecture)
        self.memory_attention = MemoryAttention(self.architecture)
        self.object_pointer_proj = Mlp(width, width, 3)
        self.temporal_positional_encoding_projection_layer = nn.Dense(memory_width)
        self.no_memory = self.param("no_memory_embedding", EMBEDDING_INIT, (1, 1, width))
        self.age_embeddings = self.param(
            "memory_temporal_positional_encoding", EMBEDDING_INIT, (MAX_MEMORIES, 1, 1, memory_width)
        )

    def __call__(self, image: Float[Array, "size size 3"]) -> MaskPredictions:
        """Runs every submodule once, which `init` requires."""
        features = self.encode_image(image)
        masks = self.decode_with_prompt(features, jnp.zeros((1, 2)), (PointLabel.INSIDE,))
        entry = self.encode_memory(features, masks.logits[0], masks.tokens[0])
        return self.decode_with_memory(features, init_bank(entry, 2))

    def encode_image(self, image: Float[Array, "size size 3"]) -> Features:
        """Returns the features of an RGB `image` with values from 0 to 1."""
        return self.vision_encoder((image - IMAGENET_MEAN) / IMAGENET_STD)

    def decode_with_prompt(
        self, features: Features, points: Float[Array, "n 2"], labels: tuple[PointLabel, ...]
    ) -> MaskPredictions:
        """Predicts masks in `features` for `points`, in fractions of the image's side, with `labels`."""
        prompt = self.prompt_encoder(points, labels, len(features.coarse))
        return self.mask_decoder(features._replace(coarse=features.coarse + self.no_memory), prompt)

    def decode_with_memory(self, features: Features, bank: MemoryBank) -> MaskPredictions:
        """Predicts masks in `features` for the target in the memory `bank`."""
        coarse = self.memory_attention(features.coarse, self._make_memory_inputs(bank))
        prompt = self.prompt_encoder(jnp.zeros((0, 2)), (), len(coarse))
        return self.mask_decoder(features._replace(coarse=coarse), prompt)

    def encode_memory(
        self, features: Features, logits: Array, token: Array, binarize: bool = False
    ) -> MemoryEntry:
        """Encodes a frame's `features` with one mask's `logits` and `token`. Prompted frames `binarize`."""
        logits = jax.image.resize(logits, (MASK_STRIDE * len(logits),) * 2, "linear")
        mask = (logits > 0).astype(logits.dtype) if binarize else jax.nn.sigmoid(logits)
        return MemoryEntry(self.memory_encoder(features.coarse, mask), self.object_pointer_proj(token))

    def _make_memory_inputs(self, bank: MemoryBank) -> MemoryInputs:
        capacity, cell_count, channels = bank.cells.shape
        width = self.architecture.width
        tokens_per_pointer = width // channels
        # The last age embedding, at index -1, is that of a prompted frame.
        age_embeddings = self.age_embeddings[np.arange(capacity) - 1, 0]
        cell_positions = encode_grid_positions(math.isqrt(cell_count), channels) + age_embeddings
        # The prompted frame's age is limited to the range that the model was trained on.
        ages = jnp.arange(MAX_POINTERS).at[0].set(jnp.minimum(bank.entry_count, MAX_POINTERS))
        times = encode_times(ages / (MAX_POINTERS - 1), width)
        pointer_positions = self.temporal_positional_encoding_projection_layer(times)
        is_cell_valid = (np.arange(capacity) < bank.frame_count).repeat(cell_count)
        is_pointer_valid = (np.arange(MAX_POINTERS) < bank.entry_count).repeat(tokens_per_pointer)
        return MemoryInputs(
            cells=bank.cells,
            cell_positions=cell_positions,
            pointers=bank.pointers.reshape(-1, channels),
            pointer_positions=pointer_positions.repeat(tokens_per_pointer, axis=0),
            is_valid=jnp.concatenate([is_cell_valid, is_pointer_valid]),
        )


def get_variable_shapes(architecture: Architecture) -> VariableDict:
    """Returns the shapes of the variables of `Sam(architecture)`."""
    image = np.zeros((MAX_STRIDE, MAX_STRIDE, 3), np.float32)
    return jax.eval_shape(Sam(architecture).init, jax.random.key(0), image)


def convert_torch_weights(architecture: Architecture, tensors: Mapping[str, np.ndarray]) -> VariableDict:
    """Converts the state dict `tensors` to the variables of `Sam(architecture)`.

    Raises `InputError` for a tensor that is missing, has the wrong shape or is not finite.
    """

    def convert_tensor(path: tuple, expected: jax.ShapeDtypeStruct) -> jax.Array:
        *module_path, param_name = (key.key for key in path[1:])
        name = ".".join([*module_path, param_name])
        if name not in tensors and param_name in ("kernel", "scale"):
            name = ".".join([*module_path, "weight"])
        if name not in tensors:
            raise InputError(f"it has no tensor {name}")
        tensor = tensors[name].astype(np.float32, copy=False)
        if param_name == "kernel" and tensor.ndim >= 2:
            tensor = np.moveaxis(tensor, (0, 1), (-1, -2))
            # 1x1 convolutions are dense layers here.
            tensor = tensor[0, 0] if tensor.shape[:-2] == (1, 1) else tensor
        if tensor.shape != expected.shape:
            raise InputError(f"the shape {tensors[name].shape} of its tensor {name} contradicts its config")
        if not np.isfinite(tensor).all():
            raise InputError(f"its tensor {name} contains NaN or infinity")
        return jax.device_put(np.ascontiguousarray(tensor))

    return jax.tree.map_with_path(convert_tensor, get_variable_shapes(architecture))
