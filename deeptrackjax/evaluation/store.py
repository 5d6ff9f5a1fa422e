"""The result store: the files of a run's directory, and the rule for reusing them.

docs/formats.md describes the layout. A directory only ever holds results of one identity.
"""

import contextlib
import hashlib
import json
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

import deeptrackjax
from deeptrackjax.core import hashing
from deeptrackjax.core.errors import InputError
from deeptrackjax.evaluation import result_paths
from deeptrackjax.evaluation.protocols import Trial
from deeptrackjax.evaluation.trials import TrialResult
from deeptrackjax.evaluation.variants import Run, sanitize_name
from deeptrackjax.io import files, output_files
from deeptrackjax.io.annotations import box_files, delimited
from deeptrackjax.io.datasets import Sequence
from deeptrackjax.io.video import images

FORMAT_VERSION = 1
SETTINGS_FILE = "settings.json"
DIRECTORY_HASH_LENGTH = 12
ERROR_HINT = "remove it, or choose another run name or output directory"


def make_run_identity(run: Run, tracker_identity: dict[str, Any]) -> dict[str, Any]:
    """Returns what stored results must match: `Tracker.get_identity()`, and the per-sequence settings."""
    tracker = run.tracker if isinstance(run.tracker, str) else run.tracker.name
    return {**tracker_identity, "tracker": tracker, "per_sequence": run.per_sequence}


def get_run_directory(results_directory: Path, run: Run) -> Path:
    """Returns the subdirectory of `results_directory` that has the name of `run`."""
    if run.name.startswith(".") or not run.name.strip() or re.search(r"[/\\\0]", run.name):
        raise InputError(f"a run's name must be a plain directory name, not {run.name!r}")
    return results_directory / run.name


def get_hashed_run_directory(results_directory: Path, run: Run, identity: dict[str, Any]) -> Path:
    """Returns the subdirectory of `results_directory` named after the tracker of `run` and its `identity`."""
    tracker_name = sanitize_name(run.resolve_spec().name).strip(".")
    return results_directory / f"{tracker_name}-{hashing.hash_json(identity)[:DIRECTORY_HASH_LENGTH]}"


@contextlib.contextmanager
def lock_run_directory(directory: Path, run: Run, identity: dict[str, Any]) -> Iterator[None]:
    """Reserves a run's directory for one identity. Commands with the same identity may write concurrently.

    Args:
        directory: The run's directory. If it is unused, it gets a new settings.json.
        run: The run, whose `weights` are recorded for the reader.
        identity: The result of `make_run_identity`.

    Raises:
        InputError: The directory has results of another identity, or a command with one has reserved it.
    """
    directory.mkdir(parents=True, exist_ok=True)
    # The operating system releases a lock when its process dies, so a killed command reserves nothing.
    lock_path = directory / f".{uuid.uuid4().hex}.running"
    with contextlib.ExitStack() as stack:
        with filelock.FileLock(directory / ".lock"):
            if any(directory.rglob("[!.]*.txt")):
                _check_identity(directory, identity, "holds results")
            elif any(map(_is_locked, directory.glob(".*.running"))):
                _check_identity(directory, identity, "is in use by another command")
            else:
                signature = SETTINGS_FILE, '"format_version": '
                output_files.check_directory(directory, [SETTINGS_FILE], signature=signature)
                versions = {"format_version": FORMAT_VERSION, "version": deeptrackjax.__version__}
                record = {**versions, "weights": run.weights, **identity}
                output_files.write_text(directory / SETTINGS_FILE, json.dumps(record, indent=2) + "\n")
            stack.callback(lock_path.unlink, missing_ok=True)
            stack.enter_context(filelock.FileLock(lock_path))
        yield


def hash_frames(sequence: Sequence) -> str:
    """Hashes the first frame's pixels and each frame file's size. Reading all of LaSOT would take hours."""
    suffixes = {*images.IMAGE_SUFFIXES, ".mp4"}
    paths = sorted(path for path in sequence.directory.rglob("[!.]*") if path.suffix.lower() in suffixes)
    first_frame_hash = hashlib.sha256(next(sequence.read_frames()).tobytes()).hexdigest()
    return hashing.hash_json([first_frame_hash, *(path.stat().st_size for path in paths)])


def hash_inputs(frames_hash: str, trial: Trial) -> str:
    """Hashes what a tracker receives in `trial`, on a sequence whose `hash_frames` is `frames_hash`."""
    return hashing.hash_json(
        [frames_hash, trial.start, *map(float, trial.box), trial.length, trial.seed_offset]
    )


def has_result(directory: Path, sequence: Sequence, inputs_hash: str) -> bool:
    """Returns whether `directory` has a result for `sequence`, and raises if it has another `inputs_hash`."""
    boxes_path, hash_path = directory / f"{sequence.name}.txt", _get_inputs_hash_path(directory, sequence)
    if not boxes_path.exists():
        return False
    if not hash_path.exists() or hash_path.read_text(encoding="utf-8") != inputs_hash:
        raise InputError(
            f"{boxes_path} is not known to come from these frames and this initial box: {ERROR_HINT}"
        )
    return True


def write_result(directory: Path, sequence: Sequence, result: TrialResult, inputs_hash: str = "") -> None:
    """Writes the `result` for `sequence` to `directory`. Without its `inputs_hash` it is never reused."""
    seconds_path, trained_path, lost_path = result_paths.get_per_frame_paths(directory, sequence)
    contents = {_get_inputs_hash_path(directory, sequence): inputs_hash} if inputs_hash else {}
    contents[seconds_path] = "".join(f"{seconds:.8f}\n" for seconds in result.seconds)
    contents[trained_path] = "".join(f"{int(flag)}\n" for flag in result.trained)
    contents[lost_path] = "".join(f"{int(flag)}\n" for flag in result.lost)
    # Written last, since this file marks the result as complete.
    contents[directory / f"{sequence.name}.txt"] = box_files.format_boxes(result.boxes)
    for path, text in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(path, text)


def read_result(directory: Path, sequence: Sequence) -> TrialResult:
    """Returns the result that `write_result` wrote to `directory` for `sequence`."""
    paths = result_paths.get_per_frame_paths(directory, sequence)
    seconds, trained, lost = (delimited.read_numbers(path)[:, 0] for path in paths)
    boxes = box_files.read_boxes(directory / f"{sequence.name}.txt")
    return TrialResult(boxes, seconds, trained > 0, lost > 0)


def _get_inputs_hash_path(directory: Path, sequence: Sequence) -> Path:
    return directory / "inputs" / f"{sequence.name}.sha256"


def _is_locked(path: Path) -> bool:
    try:
        with filelock.FileLock(path, timeout=0):
            return False
    except filelock.Timeout:
        return True


def _check_identity(directory: Path, identity: dict[str, Any], status: str) -> None:
    """Raises unless the settings.json in `directory` matches `identity`. `status` is part of the message."""
    try:
        saved = dict(json.loads((directory / SETTINGS_FILE).read_bytes()))
    except (FileNotFoundError, TypeError, ValueError) as error:
        raise InputError(f"{directory} {status} with unknown settings: {ERROR_HINT}") from error
    if mismatch := hashing.find_mismatch(saved, identity):
        raise InputError(f"{directory} {status} with {mismatch}: {ERROR_HINT}")
