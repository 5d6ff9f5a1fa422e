"""A tracker's identity: the settings and hashes that determine its boxes.

`track --resume`, `evaluate` and `compare` store it, and reuse their results only while it is unchanged.
"""

from importlib import metadata
from typing import Any

from deeptrackjax.core import hashing
from deeptrackjax.core.compiler import compile_tracker
from deeptrackjax.core.losses import BUILT_IN_LOSSES, Loss
from deeptrackjax.core.specs import TrackerSpec
from deeptrackjax.core.tracker import Parts
from deeptrackjax.core.user_functions import SeparatedFunction
from deeptrackjax.io import program_cache
from deeptrackjax.tracking import registry

LIBRARIES = "av", "flax", "jax", "jaxlib", "numpy", "optax", "pillow"
# The code between a frame's file and its box. Editing any other file invalidates no result.
HASHED_SOURCES = (
    "core/*.py",
    "trackers/**/*.py",
    "tracking/*.py",
    "io/video/*.py",
    "io/datasets.py",
    "evaluation/frame_cache.py",
    "evaluation/runner.py",
    "evaluation/trials.py",
)


def compute_identity(
    spec: TrackerSpec, loss: Loss | None, parts: Parts, components: dict[str, SeparatedFunction]
) -> dict[str, Any]:
    """Returns the value of `Tracker.get_identity`.

    User code is hashed by the program that it lowers to. The package's code is hashed by its syntax trees,
    since its programs differ between devices and one run may use several kinds.

    Args:
        spec: The tracker's spec, with the caller's settings applied.
        loss: The function that `spec.loss` resolved to.
        parts: What was built from the two.
        components: What the given `spec.components` resolved to.
    """
    loss_name = next((name for name, function in BUILT_IN_LOSSES.items() if function is loss), None)
    loss_hash = None
    if loss is not None and loss_name is None:
        loss_hash = hashing.hash_json(
            [hashing.hash_loss(loss, (n,), (n,)) for n in parts.algorithm.loss_sizes]
        )
    is_built_in = registry.is_built_in(spec)
    return {
        # First, so that a mismatch after an upgrade is reported as that.
        "code_sha256": program_cache.load_or_compute(
            HASHED_SOURCES, lambda: hashing.hash_source(*HASHED_SOURCES)
        ),
        "tracker": spec.name,
        "settings": spec.config.as_dict(),
        "loss": spec.loss if isinstance(spec.loss, str) else loss_name,
        **{name: value if isinstance(value, str) else None for name, value in spec.components.items()},
        "weights": spec.weights,
        "libraries": {name: metadata.version(name) for name in LIBRARIES if _is_installed(name)},
        "loss_sha256": loss_hash,
        **{name + hashing.HASH_SUFFIX: _hash_component(components.get(name)) for name in spec.components},
        "weights_sha256": None if parts.weights is None else hashing.hash_pytree(parts.weights),
        "cues_sha256": hashing.hash_json(parts.cue_hashes) if parts.cue_hashes else None,
        "tracker_sha256": None
        if is_built_in
        else hashing.hash_tracker(lambda _: compile_tracker(spec.name, parts)),
    }


def _hash_component(function: SeparatedFunction | None) -> str | None:
    return function and hashing.hash_json([function.program_hashes, hashing.hash_pytree(function.arguments)])


def _is_installed(name: str) -> bool:
    """PyAV is imported only for video files, so a machine that tracks images may lack it."""
    return any(metadata.distributions(name=name))
