"""Follow an object through a video, given one box."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deeptrackjax.core.diagnostics import Info as Info
    from deeptrackjax.core.errors import InputError as InputError
    from deeptrackjax.core.marks import Mark as Mark
    from deeptrackjax.core.settings import Outline as Outline
    from deeptrackjax.core.settings import Settings as Settings
    from deeptrackjax.core.settings import setting as setting
    from deeptrackjax.core.specs import TrackerSpec as TrackerSpec
    from deeptrackjax.core.tracker import Algorithm as Algorithm
    from deeptrackjax.core.tracker import Estimate as Estimate
    from deeptrackjax.core.tracker import Parts as Parts
    from deeptrackjax.core.tracker import State as State
    from deeptrackjax.core.tracker import Tracker as Tracker
    from deeptrackjax.core.views import View as View
    from deeptrackjax.evaluation.api import compare as compare
    from deeptrackjax.evaluation.api import evaluate as evaluate
    from deeptrackjax.evaluation.api import tune as tune
    from deeptrackjax.io.annotations.track_table import read_track as read_track
    from deeptrackjax.postprocess.intervals import Span as Span
    from deeptrackjax.postprocess.intervals import doubtful_spans as doubtful_spans
    from deeptrackjax.postprocess.measurements import measure as measure
    from deeptrackjax.postprocess.measurements import save_measurements as save_measurements
    from deeptrackjax.postprocess.rendering import Unsure as Unsure
    from deeptrackjax.postprocess.rendering import render as render
    from deeptrackjax.tracking.api import track as track
    from deeptrackjax.tracking.factory import make_tracker as make_tracker
    from deeptrackjax.tracking.registry import find_spec as find_spec
    from deeptrackjax.tracking.states import load_state as load_state
    from deeptrackjax.tracking.states import save_state as save_state
    from deeptrackjax.tracking.targets import Targets as Targets

__version__ = "0.5.0"

# Imported on first use, so that --help does not import JAX.
_MODULES = {
    "track": "tracking.api",
    "Mark": "core.marks",
    "Estimate": "core.tracker",
    "Info": "core.diagnostics",
    "make_tracker": "tracking.factory",
    "Tracker": "core.tracker",
    "State": "core.tracker",
    "Targets": "tracking.targets",
    "save_state": "tracking.states",
    "load_state": "tracking.states",
    "read_track": "io.annotations.track_table",
    "doubtful_spans": "postprocess.intervals",
    "Span": "postprocess.intervals",
    "render": "postprocess.rendering",
    "Unsure": "postprocess.rendering",
    "measure": "postprocess.measurements",
    "save_measurements": "postprocess.measurements",
    "evaluate": "evaluation.api",
    "compare": "evaluation.api",
    "tune": "evaluation.api",
    "InputError": "core.errors",
    "TrackerSpec": "core.specs",
    "find_spec": "tracking.registry",
    "Settings": "core.settings",
    "setting": "core.settings",
    "Outline": "core.settings",
    "Parts": "core.tracker",
    "Algorithm": "core.tracker",
    "View": "core.views",
}

if not TYPE_CHECKING:  # A type checker reads the imports above, and so detects misspelled names.
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*_MODULES, "__version__"]
