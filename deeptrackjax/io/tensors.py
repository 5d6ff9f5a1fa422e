"""Stores pytrees of arrays as safetensors files, with a kind, a format version and JSON metadata."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.tracker import Arrays, Shapes
from deeptrackjax.io import files

Tree = TypeVar("Tree")  # A pytree of arrays.
# (stored arrays, expected shapes) -> the arrays in the current format. It may raise `InputError`.
Migration = Callable[[Arrays, Shapes], Arrays]


def flatten_tree(tree: object) -> Arrays:
    """Returns the leaves of `tree` as NumPy arrays, keyed by dotted path as in a file. They may be views."""
    return {
        _format_path(keys): np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf, order="C")
        for keys, leaf in jax.tree.leaves_with_path(tree)
    }


def save_tree(
    path: Path,
    kind: str,
    tree: object,
    metadata: Mapping[str, object],
    version: int = 1,
    like: Path | None = None,
) -> None:
    """Writes `tree` with its `kind`, format `version` and JSON `metadata`, by `atomic_write(path, like)`."""
    header = json.dumps({"kind": kind, "format_version": version, **metadata})
    with files.atomic_write(path, like) as temporary_path:
        mode = temporary_path.stat().st_mode
        safetensors.numpy.save_file(flatten_tree(tree), temporary_path, {"deeptrackjax": header})
        temporary_path.chmod(mode)  # safetensors creates a private file in its place.


def read_metadata(path: Path, kind: str, max_version: int = 1) -> dict[str, Any]:
    """Returns the metadata at `path`, which must have this `kind` and a version up to `max_version`."""
    with _open_file(path) as file:
        header = json.loads((file.metadata() or {}).get("deeptrackjax", "{}"))
    if header.get("kind") != kind:
        raise InputError(f"{path} holds {header.get('kind', 'arrays of another program')}, not {kind}")
    if header["format_version"] > max_version:
        raise InputError(f"{path} has format version {header['format_version']}: upgrade deeptrackjax")
    return header


def has_package_metadata(path: Path) -> bool:
    """Returns whether `path` was written by `save_tree`."""
    if not path.is_file():
        return False
    with _open_file(path) as file:
        return "deeptrackjax" in (file.metadata() or {})


def load_tree(path: Path, like: Tree, migrate: Migration | None = None) -> Tree:
    """Reads `path` into the structure, shapes and dtypes of `like`, after applying `migrate`.

    An empty leaf of `like` is optional, and may be stored with any shape.
    """
    arrays, shapes = (
        read_arrays(path),
        {_format_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(like)},
    )
    try:
        arrays = migrate(arrays, shapes) if migrate else arrays
    except KeyError as error:
        raise InputError(f"{path} does not fit: it has no array {error.args[0]}") from error
    except InputError as error:
        raise InputError(f"{path} does not fit: {error}") from error

    def read_leaf(keys: tuple, leaf: jax.ShapeDtypeStruct) -> np.ndarray | jax.Array:
        name = _format_path(keys)
        if 0 in leaf.shape:
            return arrays.get(name, np.zeros(leaf.shape)).astype(leaf.dtype)
        if name not in arrays:
            raise InputError(f"{path} does not fit: it has no array {name}")
        array = (
            jax.random.wrap_key_data(jnp.asarray(arrays[name]))
            if _is_key(leaf)
            else arrays[name].astype(leaf.dtype, copy=False)
        )
        if array.shape != leaf.shape:
            raise InputError(f"{path} does not fit: {name} has shape {array.shape}, not {leaf.shape}")
        return array

    tree = jax.tree.map_with_path(read_leaf, like)
    if unexpected := arrays.keys() - shapes.keys():
        raise InputError(f"{path} does not fit: it has an unexpected array {min(unexpected)}")
    return tree


def read_arrays(path: Path, prefixes: str | tuple[str, ...] = "") -> dict[str, np.ndarray]:
    """Returns the arrays of any safetensors file whose names start with one of `prefixes`."""
    with _open_file(path) as file:
        return {name: file.get_tensor(name) for name in file.keys() if name.startswith(prefixes)}  # noqa: SIM118


def _open_file(path: Path) -> safetensors.safe_open:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is truncated or not a safetensors file ({error})") from error


def _format_path(keys: tuple) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator=".")


def _is_key(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
