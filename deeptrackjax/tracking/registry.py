"""Resolves a tracker's name, built-in or user-defined, to its spec. This module does not import JAX."""

import dataclasses
import functools
import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deeptrackjax.core import plugins
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.specs import FUNCTION_NAMES, TrackerSpec
from deeptrackjax.trackers.dcf import config as dcf
from deeptrackjax.trackers.deeptrack import config as deeptrack
from deeptrackjax.trackers.dlt import config as dlt
from deeptrackjax.trackers.sam2 import config as sam2

if TYPE_CHECKING:
    from deeptrackjax.core.losses import Loss


@dataclasses.dataclass(frozen=True)
class _LazyBuilder:
    """Defers importing a builder, so that `--help` does not import JAX. A worker's copy compares equal."""

    package: str
    function: str

    def __call__(self, *arguments: object) -> Any:
        module = importlib.import_module(f"deeptrackjax.trackers.{self.package}.builder")
        return getattr(module, self.function)(*arguments)


_SPECS: list[TrackerSpec] = [
    TrackerSpec("fast", dcf.FastConfig(), _LazyBuilder("dcf", "build_fast")),
    TrackerSpec("robust", dcf.RobustConfig(), _LazyBuilder("dcf", "build_robust")),
    TrackerSpec("precise", sam2.PreciseConfig(), _LazyBuilder("sam2", "build_precise")),
    TrackerSpec(
        name="dlt",
        config=dlt.DLTConfig(),
        build=_LazyBuilder("dlt", "build_dlt"),
        loss="squared",
        presets=dlt.PRESETS,
        components={"optimizer": None, "likelihood": None},
    ),
    TrackerSpec(
        name="deeptrack",
        config=deeptrack.DeepTrackConfig(),
        build=_LazyBuilder("deeptrack", "build_deeptrack"),
        loss="structural",
        presets=deeptrack.PRESETS,
        components={"optimizer": None},
    ),
    TrackerSpec(
        name="deeptrack-face",
        config=deeptrack.ClassSpecificConfig(),
        build=_LazyBuilder("deeptrack", "build_class_specific"),
        loss="structural",
        presets=deeptrack.PRESETS,
        components={"optimizer": None},
    ),
]
BUILT_IN_TRACKERS = {spec.name: spec for spec in _SPECS}
DEFAULT_TRACKER = "fast"


def find_spec(tracker: str | TrackerSpec) -> TrackerSpec:
    """Returns the spec for a built-in name, "module:name" or "path/file.py:name". A spec passes through."""
    if isinstance(tracker, TrackerSpec):
        return tracker
    if not isinstance(tracker, str):
        raise InputError(f"a tracker must be a name or a TrackerSpec, not a {type(tracker).__name__}")
    if tracker in BUILT_IN_TRACKERS:
        return BUILT_IN_TRACKERS[tracker]
    if not plugins.is_reference(tracker):
        names = ", ".join(BUILT_IN_TRACKERS)
        raise InputError(f"unknown tracker {tracker!r}; the trackers are {names}, or module:name")
    path = Path(tracker.rpartition(":")[0])
    return _load_user_spec(tracker, Path.cwd(), path.read_bytes() if path.is_file() else None)


def resolve_spec(
    tracker: str | TrackerSpec,
    loss: "str | Loss | None" = None,
    weights: str | os.PathLike | None = None,
    preset: str | None = None,
    /,
    **settings: object,
) -> TrackerSpec:
    """Returns the spec of `tracker` with the other arguments of `make_tracker` validated and applied."""
    spec = find_spec(tracker)
    config = spec.configured(preset, **settings)
    changes: dict[str, Any] = {**spec.presets.get(preset or "", {}), **settings}
    functions = {name: changes.get(name) for name in FUNCTION_NAMES if name not in vars(config)}
    preset_loss = functions.pop("loss", None)
    loss = preset_loss if loss is None else loss
    components = {name: value for name, value in functions.items() if value is not None}
    for name in components:
        if name not in spec.components or not is_built_in(spec):
            names = ", ".join(item.name for item in _SPECS if name in item.components)
            raise InputError(f"{spec.name} takes no {name}; the trackers that take one are {names}")
    overrides = [name for name, value in vars(config).items() if value != getattr(spec.config, name)]
    overrides += [name for name, value in (("loss", loss), ("weights", weights)) if value is not None]
    return dataclasses.replace(
        spec,
        config=config,
        loss=spec.loss if loss is None else loss,
        weights=spec.weights if weights is None else os.fspath(weights),
        overrides=(*spec.overrides, *overrides, *components),
        components={**spec.components, **components},
    )


def is_built_in(spec: TrackerSpec) -> bool:
    """Returns whether the package's own code builds the tracker, whatever its settings, loss and weights."""
    return any(spec.build == built_in.build for built_in in _SPECS)


@functools.lru_cache(maxsize=32)
def _load_user_spec(reference: str, _directory: Path, _source: bytes | None) -> TrackerSpec:
    """Cached by working directory and file contents, so that an unchanged tracker is compiled once."""
    spec = plugins.load_object(reference, "tracker")
    if not isinstance(spec, TrackerSpec):
        raise InputError(f"{reference} must be a deeptrackjax.TrackerSpec, not a {type(spec).__name__}")
    return spec
