"""Converts the key of a resume file in format version 1."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deeptrackjax.core.errors import InputError
from deeptrackjax.tracking.registry import BUILT_IN_TRACKERS

RENAMED_SETTINGS = {
    "least_region": "min_region_size",
    "looks": "max_refinements",
    "calm_above": "skip_refinement_iou",
    "patience": "redetection_delay",
    "neighbours": "neighbor_count",
    "pca_size": "pca_components",
    "first_share": "first_frame_probability",
}
# Settings of `fast` and `robust` that are now constants with these values.
REMOVED_SETTINGS = """
    squareness=0.49 eager_frames=6 first_share=0.22 histogram_rate=0.047 momentum=1.0 velocity_rate=0.6
    sure_above=0.45 settled_above=0.7 score_weight=0.2 calm_score=0.65 unsure_gain=0.2 centre_gain=0.85
    centre_feedback=0.8 size_feedback=0.26 offset_kept=0.6 template_rate=0.6 trust_from=0.05
    trust_range=0.3 usual_rate=0.034 score_evidence=0.9 score_vouches=0.5 easy_above=0.45
    promising_above=0.15 deep_label_sigma=0.21 deep_penalty=0.00075 deep_edge_penalty=0.006
    deep_rate=0.028 deep_first_share=0.22
""".split()  # noqa: SIM905
JOB_ENTRIES = ("format", "channel", "slice", "fps", "tracker", "seed", "backward", "start", "boxes")


def migrate_key(
    plan: dict[str, Any], current: dict[str, Any], hash_files: Callable[[list[Path]], str]
) -> dict[str, Any]:
    """Returns `plan` as a resume key. What version 1 did not record is taken to be unchanged.

    Args:
        plan: The stored key. It has settings at its top level, and hashes of files in place of programs.
        current: The key of the job that would resume.
        hash_files: The function that version 1 hashed files with.
    """

    def hash_if_file(name: str | None) -> str | None:
        return hash_files([Path(name)]) if name and Path(name).is_file() else None

    key = current | {name: plan[name] for name in JOB_ENTRIES} | {"input_sha256": plan["input"]}
    built_in = BUILT_IN_TRACKERS.get(plan["tracker"])
    key["loss"] = plan["loss"] or (built_in.loss if built_in else current["loss"])
    key["settings"] = dict(current["settings"])
    removed_defaults = dict(entry.split("=") for entry in REMOVED_SETTINGS)
    for name, value in plan.items():
        if (new_name := name if name in key["settings"] else RENAMED_SETTINGS.get(name)) in key["settings"]:
            key["settings"][new_name] = value
        elif removed_defaults.get(name, str(value)) != str(value):
            raise InputError(f"the run to resume has {name}={value}, which is no longer a setting")
    if plan["weights"] != (hash_if_file(current["weights"]) or current["weights"]):
        key["weights_sha256"] = ""
    module = re.sub(r":\w+(\(.*\))?$", "", current["loss"] or "")
    if plan["loss's file"] != hash_if_file(getattr(sys.modules.get(module), "__file__", module)):
        key["loss_sha256"] = ""
    return key
