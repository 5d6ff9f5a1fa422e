"""Writes masks in DAVIS's format: an indexed PNG per frame, in which a target's value is its id + 1.

They follow the rule of `output_files`, but each holds its own hash in place of an entry in a manifest, since
tools for DAVIS expect nothing but masks in the directory.
"""

import hashlib
import io
import logging
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from deeptrackjax.core import masks
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.tracker import Estimates
from deeptrackjax.io import files
from deeptrackjax.io.video.frames import Frame

MAX_TARGET_ID = 254
MASK_NAME_PATTERN = re.compile(r"(\d{5}|[1-9]\d{5,})\.png", re.IGNORECASE)
TEMPORARY_NAME_PATTERN = re.compile(r"\.\d{5,}\.\d+\.part\.png")  # Left by `atomic_write` in a killed run.
SOFTWARE_TEXT = b"Software\0deeptrackjax"  # A text chunk that every release writes.
# The text chunk after the header holds the input's hash, and a hash of the rest of the file.
HASH_KEYWORD = b"deeptrackjax\0"
HASH_CHUNK_PATTERN = re.compile(rb".{4}tEXt%b(\w*) \w{64}.{4}" % HASH_KEYWORD, re.DOTALL)
HEADER_SIZE = 33  # Of a PNG's signature and IHDR chunk.
# PASCAL VOC's palette, which DAVIS uses: a value's bits go in turn to red, green and blue, from the top bit.
PALETTE = bytes(
    sum((value >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3))
    for value in range(256)
    for channel in range(3)
)

logger = logging.getLogger(__name__)


def check_ids(ids: Iterable[int]) -> None:
    """Raises `InputError` for a target id that an indexed PNG cannot represent."""
    if (max_id := max(ids)) > MAX_TARGET_ID:
        raise InputError(f"mask files support target ids up to {MAX_TARGET_ID}, not {max_id}")


def check_directory(directory: Path, start_frame: int, input_hash: str, used_paths: Iterable[Path]) -> None:
    """Raises `InputError` if masks cannot be written, or would destroy a file. Nothing is modified.

    Args:
        directory: The value of `--masks`.
        start_frame: The first frame that will get a mask.
        input_hash: Identifies the input, or is empty if that is not on disk.
        used_paths: The run's other files, and the directories from which it reads frames.
    """
    for path in used_paths:
        both_exist = directory.exists() and path.exists()
        if directory.samefile(path) if both_exist else directory.resolve() == path.resolve():
            raise InputError(f"cannot write masks to {directory}: this command uses it already")
    files.check_directory_writable(directory)
    earlier_masks = _find_earlier_masks(directory, input_hash)
    first_frame = min((int(path.stem) for path in earlier_masks), default=start_frame)
    if first_frame < start_frame:
        raise InputError(
            f"{directory} has masks from frame {first_frame}, which a start at frame {start_frame} "
            "would lose: give another --masks"
        )


def open_directory(directory: Path, first_frame: int, input_hash: str) -> Callable[[Frame, Estimates], None]:
    """Removes an earlier run's masks, and returns a function that atomically writes a frame's.

    Args:
        directory: As for `check_directory`. It is created if needed.
        first_frame: The first frame that will get a mask. All masks get the permissions that its mask has.
        input_hash: As for `check_directory`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    earlier_masks, first_path = _find_earlier_masks(directory, input_hash), _get_path(directory, first_frame)
    if unverified_paths := [path for path, is_verified in earlier_masks.items() if not is_verified]:
        backup_directory = files.find_unused_path(str(directory / "backup"), "")
        backup_directory.mkdir()
        for path in unverified_paths:
            path.rename(backup_directory / path.name)
        logger.warning(
            f"the earlier masks may be edited or another input's: they are kept in {backup_directory}"
        )
    for path in list(directory.iterdir()):
        if TEMPORARY_NAME_PATTERN.fullmatch(path.name) or (path in earlier_masks and path != first_path):
            path.unlink()

    def write_mask(frame: Frame, estimates: Estimates) -> None:
        label_map = masks.labelled(masks.shown(estimates), np.shape(frame.image))[0]
        image, buffer = Image.fromarray(label_map.astype(np.uint8)), io.BytesIO()
        image.putpalette(PALETTE)
        metadata, path = PngImagePlugin.PngInfo(), _get_path(directory, frame.number)
        metadata.add(b"tEXt", SOFTWARE_TEXT)
        image.save(buffer, "png", pnginfo=metadata)
        with files.atomic_write(path, like=first_path) as temporary_path:
            temporary_path.write_bytes(_insert_hashes(buffer.getvalue(), path.name, input_hash))

    return write_mask


def _get_path(directory: Path, frame_number: int) -> Path:
    return directory / f"{frame_number:05}.png"


def _insert_hashes(png: bytes, name: str, input_hash: str) -> bytes:
    # The name is hashed too, since copying one frame's mask over another's is an edit.
    file_hash, chunk = hashlib.sha256(name.encode() + png).hexdigest(), io.BytesIO()
    PngImagePlugin.putchunk(chunk, b"tEXt", HASH_KEYWORD + f"{input_hash} {file_hash}".encode())
    return png[:HEADER_SIZE] + chunk.getvalue() + png[HEADER_SIZE:]


def _find_earlier_masks(directory: Path, input_hash: str) -> dict[Path, bool]:
    """Returns whether each earlier mask is known to be unedited and of this input.

    Raises `InputError` for a file with a mask's name that is known not to be.
    """
    paths = sorted(path for path in directory.glob("*") if MASK_NAME_PATTERN.fullmatch(path.name))
    return {path: _verify_mask(path, input_hash) for path in paths}


def _verify_mask(path: Path, input_hash: str) -> bool:
    def make_error(cause: str) -> InputError:
        return InputError(
            f"cannot write masks to {path.parent}: {path.name} there {cause}: give another --masks"
        )

    if path.is_symlink() or b"tEXt" + SOFTWARE_TEXT not in files.read_start(path):
        raise make_error("is not an earlier run's mask, or was edited")
    if not os.access(path, os.W_OK):
        raise make_error("is read-only")
    data = path.read_bytes()
    if not (match := HASH_CHUNK_PATTERN.search(data)):  # An earlier release wrote it.
        return False
    saved_hash = match[1].decode()
    if data != _insert_hashes(data[: match.start()] + data[match.end() :], path.name, saved_hash):
        raise make_error("was edited")
    if saved_hash and input_hash and saved_hash != input_hash:
        raise make_error("belongs to another video")
    return bool(saved_hash and input_hash)
