"""Reading and writing the weights files of `pretrain`, and the paths of the bundled ones.

A network's module is imported only to load its weights, since Flax is slow to import.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.io import output_files, tensors
from deeptrackjax.trackers.dlt.architecture import Architecture

if TYPE_CHECKING:
    from deeptrackjax.trackers.dcf import box_head
    from deeptrackjax.trackers.deeptrack import network as deeptrack
    from deeptrackjax.trackers.dlt import network as dlt

WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"
ENCODER_PATH = WEIGHTS_DIRECTORY / "dlt_encoder.safetensors"
FACE_CUE_PATH = WEIGHTS_DIRECTORY / "face_cue.safetensors"
BOX_HEAD_PATH = WEIGHTS_DIRECTORY / "box_head.safetensors"

BOX_HEAD_KIND = "a box head"
ENCODER_KIND = "a DLT encoder"
DETECTOR_KIND = "a DeepTrack class cue"
# One key of a dotted array name. The keys of the backbone's layers contain dots, as in 1.0.expand.
KEY_PATTERN = re.compile(r"\d+\.\d+\.\w+|\w+")


def save_encoder(
    path: Path,
    encoder: dlt.Params,
    architecture: Architecture,
    provenance: Mapping[str, object],
    dtype: type = np.float16,
) -> None:
    """Writes DLT's `encoder` to `path` in `dtype`, with its `architecture` and `provenance` as metadata."""
    metadata = {"architecture": architecture._asdict(), **provenance}
    _save_weights(path, ENCODER_KIND, encoder, dtype, metadata)


def load_encoder(path: Path) -> tuple[Architecture, dlt.Params]:
    """Returns the architecture and the parameters that `save_encoder` wrote to `path`."""
    from deeptrackjax.trackers.dlt.network import init_encoder

    stored = tensors.read_metadata(path, ENCODER_KIND)["architecture"]
    architecture = Architecture(tuple(stored["widths"]), stored["activation"], stored["colour"])
    template = jax.eval_shape(lambda: init_encoder(jax.random.key(0), architecture))
    return architecture, jax.device_put(_load_finite_weights(path, template))


def save_detector(path: Path, detector: deeptrack.Weights, provenance: Mapping[str, object]) -> None:
    """Writes `detector`, a class cue for DeepTrack, to `path` with `provenance` as metadata."""
    _save_weights(path, DETECTOR_KIND, detector, np.float32, provenance)


def load_detector(path: Path) -> deeptrack.Weights:
    """Returns the weights that `save_detector` wrote to `path`."""
    from deeptrackjax.trackers.deeptrack.network import init_weights

    tensors.read_metadata(path, DETECTOR_KIND)
    template = jax.eval_shape(lambda: init_weights(jax.random.key(0), 1))
    return jax.device_put(_load_finite_weights(path, template))


def save_box_head(path: Path, params: box_head.Params, provenance: Mapping[str, object]) -> None:
    """Writes a box head's `params` to `path` in float16, with `provenance` as metadata."""
    _save_weights(path, BOX_HEAD_KIND, params, np.float16, provenance)


def load_box_head(path: Path) -> box_head.Params:
    """Returns the parameters that `save_box_head` wrote to `path`, as NumPy arrays."""
    tensors.read_metadata(path, BOX_HEAD_KIND)
    # The shapes come from the bundled head, because tracing the network would take most of a second.
    template: dict[str, Any] = {}
    for name, array in tensors.read_arrays(BOX_HEAD_PATH).items():
        *parents, key = KEY_PATTERN.findall(name)
        node = functools.reduce(lambda node, parent: node.setdefault(parent, {}), parents, template)
        node[key] = jax.ShapeDtypeStruct(array.shape, np.float32)
    return _load_finite_weights(path, template)


def _save_weights(
    path: Path, kind: str, weights: object, dtype: type, metadata: Mapping[str, object]
) -> None:
    weights = jax.tree.map(lambda x: np.asarray(x, dtype), weights)
    if not _is_finite(weights):
        raise InputError(f"cannot write {path}: some weights are NaN or infinite in {dtype.__name__}")
    with output_files.replace_file(path, is_named=True) as temporary_path:
        tensors.save_tree(temporary_path, kind, weights, metadata)


def _load_finite_weights(path: Path, template: tensors.Tree) -> tensors.Tree:
    weights = tensors.load_tree(path, template)
    if not _is_finite(weights):
        raise InputError(f"{path} contains weights that are NaN or infinite")
    return weights


def _is_finite(weights: object) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(weights))
