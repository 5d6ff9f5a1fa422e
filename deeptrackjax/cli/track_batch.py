"""Runs `track` on each of its inputs, with that input's paths in place of directories and templates."""

import os
from collections.abc import Sequence
from pathlib import Path

from deeptrackjax.cli import process
from deeptrackjax.cli.track_request import TrackRequest, load_tracker, run_request
from deeptrackjax.core.errors import InputError
from deeptrackjax.io import output_files
from deeptrackjax.io.video import stream_names
from deeptrackjax.tracking.writer import is_earlier_track

BOX_FILE_SUFFIXES = (".csv", ".txt", ".xml", ".zip")


def run_on_sources(template: TrackRequest, source_names: Sequence[str]) -> None:
    """Runs `template` on each of `source_names`, with its paths expanded, continuing after failures."""
    outputs, path = template.outputs, template.outputs.track_path
    if len(source_names) > 1 and path is None:
        raise InputError("several inputs need --out=DIRECTORY, or an --out with {name} in it")
    # Only the flags decide the paths, since a shell pattern may match one input or several.
    has_directory = path is not None and (template.has_trailing_slash or _is_directory_name(path))
    if path and has_directory:
        suffix = {"cvat": ".xml", "mot": ".txt"}.get(outputs.format or "", ".csv")
        outputs = outputs._replace(track_path=path / f"{{name}}{suffix}")
    if (
        _is_template(outputs.track_path)
        and outputs.mask_directory
        and not _is_template(outputs.mask_directory)
    ):
        outputs = outputs._replace(mask_directory=outputs.mask_directory / "{name}")
    requests = [_expand_paths(template._replace(source_name=name, outputs=outputs)) for name in source_names]
    if len(requests) > 1:
        _check_no_path_conflicts(requests)
        load_tracker(template)  # An error here would repeat for every input.
    for request in requests:
        if has_directory and request.outputs.track_path:
            request.outputs.track_path.parent.mkdir(parents=True, exist_ok=True)
    if len(requests) == 1:
        return run_request(requests[0])

    failed_names = []
    for number, request in enumerate(requests, 1):
        process.log_message(f"{request.source_name} ({number} of {len(requests)})")
        try:
            run_request(request)
        except (InputError, OSError) as error:
            process.log_error(error)
            failed_names.append(request.source_name)
    if failed_names:
        raise InputError(f"{len(failed_names)} of {len(requests)} inputs failed: {', '.join(failed_names)}")


def _is_template(path: Path | None) -> bool:
    return "{name}" in str(path) or "{folder}" in str(path)


def _is_directory_name(path: Path) -> bool:
    """Returns whether `path` is a directory, or else is a new name without a suffix or a placeholder."""
    return path.is_dir() or not (path.suffix or _is_template(path) or os.path.lexists(path))


def _expand_paths(request: TrackRequest) -> TrackRequest:
    """Substitutes {name} and {folder} in every path, and finds the box file if --boxes is a directory."""
    source_path, outputs = Path(request.source_name), request.outputs
    name = Path(os.path.abspath(source_path)).name if source_path.is_dir() else source_path.stem

    def expand_path(path: Path | None) -> Path | None:
        if "{folder}" in str(path) and stream_names.is_stream(request.source_name):
            raise InputError(f"{request.source_name} is a stream, so it has no {{folder}} for {path}")
        return path and Path(str(path).replace("{name}", name).replace("{folder}", str(source_path.parent)))

    outputs = outputs._replace(
        track_path=expand_path(outputs.track_path),
        video_path=expand_path(outputs.video_path),
        mask_directory=expand_path(outputs.mask_directory),
        derived_paths=frozenset(
            filter(None, map(expand_path, filter(_is_template, [outputs.track_path, outputs.video_path])))
        ),
    )
    box_path = expand_path(request.mark_flags.file)
    if box_path and box_path.is_dir():
        box_path = _find_box_file(box_path, name, outputs.track_path)
    return request._replace(mark_flags=request.mark_flags._replace(file=box_path), outputs=outputs)


def _find_box_file(directory: Path, name: str, track_path: Path | None) -> Path:
    """Returns the box file for the input `name`. It prefers any file to an output, such as `track_path`."""

    def get_rank(path: Path) -> tuple[bool, bool]:
        is_output = output_files.get_status(path) != "unknown" or is_earlier_track(path)
        return is_output, bool(track_path and track_path.exists() and path.samefile(track_path))

    candidates = [directory / (name + suffix) for suffix in BOX_FILE_SUFFIXES]
    return min(filter(Path.is_file, candidates), key=get_rank, default=candidates[0])


def _check_no_path_conflicts(requests: Sequence[TrackRequest]) -> None:
    """Raises `InputError` if an output path is also an input or an output of any request."""
    input_paths = {
        Path(path).resolve()
        for request in requests
        for path in (request.source_name, request.mark_flags.file)
        if path
    }
    source_by_output: dict[Path, str] = {}
    for request in requests:
        outputs = request.outputs
        for path in filter(None, (outputs.track_path, outputs.video_path, outputs.mask_directory)):
            if (resolved_path := path.resolve()) in input_paths:
                raise InputError(f"cannot write {path}: this command reads it")
            if resolved_path in source_by_output:
                raise InputError(
                    f"{source_by_output[resolved_path]} and {request.source_name} would both write {path}: "
                    "put {name} or {folder} in that flag"
                )
            source_by_output[resolved_path] = request.source_name
