"""Reading OTB, VOT, GOT-10k and LaSOT in the directory layouts that they are distributed in."""

import dataclasses
import functools
import re
from collections.abc import Collection, Generator, Iterator
from pathlib import Path

import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.io import otb
from deeptrackjax.io.annotations import box_files, delimited, vot_regions
from deeptrackjax.io.video import images, sources
from deeptrackjax.io.video.frames import DEFAULT_FRAME_RATE

GROUND_TRUTH_FILES = ("groundtruth_rect*.txt", "groundtruth.txt")
ABSENCE_FILES = ("absence.label", "full_occlusion.txt", "out_of_view.txt")  # Nonzero means absent.
VISIBILITY_FILE = "cover.label"  # GOT-10k's visibility level. Zero means absent.
METADATA_FILE = "meta_info.ini"  # GOT-10k's.
VIDEO_FILE = "video.mp4"  # It is read if a sequence has no images.
MAX_SEARCH_DEPTH = 3  # Directory levels from a dataset's root to a sequence.
MAX_LISTED_NAMES = 100  # In an error message.


@dataclasses.dataclass(frozen=True)
class Sequence:
    """One target in one video of a dataset. Its files are read on first use."""

    name: str
    layout: str  # otb, vot, got10k or lasot.
    directory: Path
    ground_truth_path: Path

    @property
    def origin(self) -> np.ndarray:
        """What to add to a box to get the dataset's coordinates: OTB and LaSOT count pixels from 1."""
        return np.array([1.0, 1, 0, 0]) * (self.layout in ("otb", "lasot"))

    @functools.cached_property
    def ground_truth(self) -> np.ndarray:
        """Boxes `[frames, 4]` in the dataset's coordinates. GOT-10k's test split has only the first row."""
        has_masks = self.layout == "vot" and vot_regions.has_masks(self.ground_truth_path)
        boxes = (vot_regions.read_boxes if has_masks else box_files.read_ground_truth)(self.ground_truth_path)
        if not len(boxes):
            raise InputError(f"{self.ground_truth_path} contains no boxes")
        return boxes

    @functools.cached_property
    def is_absent(self) -> np.ndarray:
        """A mask `[frames]` of where the dataset labels the target as fully occluded or out of view."""
        mask = np.zeros(len(self.ground_truth), bool)
        for file_name in (*ABSENCE_FILES, VISIBILITY_FILE):
            if (path := self.directory / file_name).exists():
                labels = delimited.read_numbers(path).ravel()
                if len(labels) != len(mask):
                    raise InputError(f"{path} has {len(labels)} values for {len(mask)} rows of ground truth")
                mask |= labels <= 0 if file_name == VISIBILITY_FILE else labels != 0
        return mask

    @functools.cached_property
    def is_visible(self) -> np.ndarray:
        """A mask `[frames]` of where the target is present, and its box is finite and has an area."""
        boxes = self.ground_truth
        return np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] > 0).all(axis=1) & ~self.is_absent

    @functools.cached_property
    def frame_size(self) -> tuple[int, int]:
        """Width and height. GOT-10k has them in its metadata, so a copy without frames can be scored."""
        if (path := self.directory / METADATA_FILE).exists():
            for line in delimited.read_lines(path):
                if match := re.match(r"resolution\W+(\d+)\D+(\d+)", line):
                    return int(match[1]), int(match[2])
        if not self._list_images() and not (self.directory / VIDEO_FILE).exists():
            raise InputError(f"{self.directory} needs its frames or {path.name}, to clip boxes to the frame")
        height, width = next(self.read_frames()).shape[:2]
        return width, height

    def read_frames(self, start: int = 0) -> Generator[np.ndarray, None, None]:
        """Returns the frames that the ground truth covers, from its row `start` on.

        The frame count is validated by this call, before any iteration.
        """
        if video_path := self._find_video():
            source = sources.open_source(str(video_path), notify=_raise_gap_error)
            numbers = self._get_annotated_range(source.frame_count or 0)[start:]
        else:
            paths = self._list_images()
            numbers = self._get_annotated_range(len(paths))[start:]
            source = images.ImageSequence(paths, DEFAULT_FRAME_RATE)
        return (frame.pixels for _, frame in zip(numbers, source.read_frames(numbers.start), strict=False))

    def read_selected_frames(self, rows: list[int]) -> list[np.ndarray]:
        """Returns the frames for a few `rows` of the ground truth, without decoding all frames in between."""

        def select_numbers(frame_count: int) -> list[int]:
            first_number = self._get_annotated_range(frame_count).start
            return [first_number + row for row in rows]

        if video_path := self._find_video():
            from deeptrackjax.io.video import video_files  # Image sequences must work without PyAV.

            return video_files.read_selected_frames(video_path, select_numbers)
        paths = self._list_images()
        return [images.read_image(paths[number]) for number in select_numbers(len(paths))]

    def _find_video(self) -> Path | None:
        path = self.directory / VIDEO_FILE
        return path if path.exists() and not self._list_images() else None

    def _list_images(self) -> list[Path]:
        paths = images.list_frame_files(_find_frame_subdirectory(self.directory) or self.directory)
        # VOT's toolkit opens frames by number, from 1 to the row count, so it ignores an extra frame 0.
        first_and_last = [path.stem.lstrip("0") for path in paths[:1] + paths[-1:]]
        has_extra_frame = self.layout == "vot" and first_and_last == ["", str(len(self.ground_truth))]
        return paths[1:] if has_extra_frame else paths

    def _get_annotated_range(self, frame_count: int) -> range:
        """Returns the numbers of the frames that the ground truth covers, out of `frame_count`."""
        row_count = len(self.ground_truth)
        if frame_count == row_count or (frame_count and row_count == 1 and self.layout != "otb"):
            return range(frame_count)
        if self.layout == "otb" and self.name in otb.ANNOTATED_RANGES:
            first, last = otb.ANNOTATED_RANGES[self.name]
            if frame_count >= last and row_count == last - first + 1:
                return range(first - 1, last)
        raise InputError(
            f"{self.directory} is incomplete: "
            f"it has {frame_count} frames for {row_count} rows of ground truth"
        )


def find_sequences(root: Path, names: Collection[str] = ()) -> list[Sequence]:
    """Returns the sequences under `root`, or only those that match `names`, as by `matches_name`."""
    if not root.is_dir():
        raise InputError(f"{root}: no such directory; {otb.format_download_hint(root, names)}")
    sequences = list(_walk_directory(root, 0, set(map(_normalize_name, names))))
    if not sequences:
        raise InputError(
            f"{root} contains no sequences: no directory in it has {' or '.join(GROUND_TRUTH_FILES)}; "
            + otb.format_download_hint(root, names)
        )
    missing_names = [
        name for name in names if not any(matches_name(sequence, name) for sequence in sequences)
    ]
    if missing_names:
        available_names = ", ".join(sequence.name for sequence in sequences[:MAX_LISTED_NAMES])
        message = f"{root} has no sequence {missing_names[0]}; it has {available_names}"
        if any(map(otb.resolve_sequence_name, missing_names)):
            message += f"; {otb.format_download_hint(root, missing_names)}"
        raise InputError(message)
    if names:
        sequences = [
            sequence for sequence in sequences if any(matches_name(sequence, name) for name in names)
        ]
    if len({sequence.name for sequence in sequences}) < len(sequences):
        raise InputError(f"{root} contains sequences with the same name: pass one split or dataset")
    return sequences


def matches_name(sequence: Sequence, name: str) -> bool:
    """Returns whether `name` is that of `sequence` or of its directory, ignoring case.

    Jogging therefore matches both of its targets, Jogging.1 and Jogging.2.
    """
    return _normalize_name(name) in map(_normalize_name, (sequence.name, sequence.directory.name))


def read_attributes(path: Path) -> dict[str, list[str]]:
    """Returns each sequence's attributes, from lines that have its name followed by them."""
    rows = [re.findall(r"[^\s,;]+", line) for line in delimited.read_lines(path)]
    return {row[0]: row[1:] for row in rows if row}


def _raise_gap_error(message: str) -> None:
    """Makes a missing frame fatal, since it would pair every later frame with the wrong row."""
    raise InputError(f"{message}; the ground truth needs every frame, so replace the file")


def _normalize_name(name: str) -> str:
    return name.strip().casefold().replace("-", ".")


def _find_frame_subdirectory(directory: Path) -> Path | None:
    return next(filter(Path.is_dir, map(directory.joinpath, images.FRAME_SUBDIRECTORIES)), None)


def _walk_directory(directory: Path, depth: int, requested_names: set[str]) -> Iterator[Sequence]:
    """Yields the sequences in or below `directory`, which is `depth` levels below the root.

    It raises `InputError` for an incomplete sequence, if `requested_names` is empty or has its name.
    """
    if sequences := _detect_sequences(directory):
        yield from sequences
        return
    children = [
        child for child in directory.iterdir() if child.is_dir() and not child.name.startswith((".", "__"))
    ]
    list_path = directory / "list.txt"
    listed_names = map(str.strip, delimited.read_lines(list_path) if list_path.exists() else [])
    expected_directories = [directory / name for name in listed_names if name]
    expected_directories += filter(_find_frame_subdirectory, children)
    for child in expected_directories:
        is_requested = not requested_names or _normalize_name(child.name) in requested_names
        if is_requested and not _detect_sequences(child):
            problem = "has no ground truth" if child.exists() else "is missing"
            raise InputError(f"{child} is incomplete: it {problem}")
    if depth < MAX_SEARCH_DEPTH:
        for child in sorted(children, key=lambda child: images.natural_sort_key(child.name)):
            yield from _walk_directory(child, depth + 1, requested_names)


def _detect_sequences(directory: Path) -> list[Sequence]:
    """Returns one sequence for each ground truth file directly in `directory`."""
    name = directory.absolute().name
    if (path := directory / "groundtruth.txt").exists():
        if (directory / "full_occlusion.txt").exists():
            return [Sequence(name, "lasot", directory, path)]
        is_got10k = (directory / VISIBILITY_FILE).exists() or name.startswith("GOT-10k")
        return [Sequence(name, "got10k" if is_got10k else "vot", directory, path)]
    paths = [  # Empty files are skipped, because Human4's first file is empty.
        path
        for path in sorted(directory.glob("groundtruth_rect*.txt"))
        if re.fullmatch(r"groundtruth_rect(\.\d+)?", path.stem) and path.read_bytes().strip()
    ]
    return [
        Sequence(name + (Path(path.stem).suffix if len(paths) > 1 else ""), "otb", directory, path)
        for path in paths
    ]
