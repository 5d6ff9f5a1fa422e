"""The rule for users' files, which every command follows for its outputs.

A command replaces or deletes only a file that the user named as its output, or one that it wrote and nobody
has edited. Each directory's manifest holds the hashes of what was written there. `check_file` and
`check_directory` run before any work, and reject other files whose names the command would use. Whatever is
then replaced without being an unedited output is first copied to NAME.bak.
"""

import contextlib
import hashlib
import io
import logging
import os
import shutil
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Literal, cast

from deeptrackjax.core.errors import InputError
from deeptrackjax.io import files

MANIFEST_NAME = (
    ".deeptrackjax-outputs"  # Lines of "SHA256 NAME". A process writes only its own, so needs no lock.
)
# "absent" includes an empty file and a stream. "unknown" is a file whose name the manifest lacks.
Status = Literal["absent", "unedited", "edited", "unknown"]

logger = logging.getLogger(__name__)


def get_status(path: Path) -> Status:
    """Returns how the file at `path` compares with the manifest."""
    if files.is_stream(path) or not path.exists() or not path.stat().st_size:
        return "absent"
    try:
        manifest = _get_manifest_path(path).read_bytes()
    except OSError:
        return "unknown"
    if _format_entry(path, "") not in manifest:
        return "unknown"
    return "unedited" if _format_entry(path, _hash_file(path)) in manifest else "edited"


def check_file(path: Path, *input_paths: Path, is_earlier_output: bool = False) -> None:
    """Raises `InputError` unless a command may write `path`, whose name it derived. Nothing is modified.

    A path that the user named needs only `files.check_writable`.

    Args:
        path: The output file.
        *input_paths: The files that the command reads.
        is_earlier_output: Whether an "unknown" file is taken for the output of a release without manifests.
    """
    files.check_writable(path, *input_paths)
    status = get_status(path)
    if status == "edited" or (status == "unknown" and not is_earlier_output):
        cause = "was edited" if status == "edited" else "is not an earlier run's output"
        raise InputError(f"cannot write {path}, which {cause}: move it, or choose another output")


def check_directory(
    directory: Path, patterns: Iterable[str], *input_paths: Path, signature: tuple[str, str]
) -> None:
    """Applies `check_file` to the files that a command may write in `directory`, which need not exist.

    Args:
        directory: The output directory.
        patterns: The names of the files, as glob patterns.
        *input_paths: The files that the command reads.
        signature: One of the files, and text in it by which every release's output is recognized.
    """
    files.check_directory_writable(directory)
    is_earlier_output = signature[1].encode() in files.read_start(directory / signature[0])
    for pattern in patterns:
        for path in sorted(directory.glob(pattern)):
            check_file(path, *input_paths, is_earlier_output=is_earlier_output)


@contextlib.contextmanager
def replace_file(path: Path, is_named: bool = False) -> Iterator[Path]:
    """As `files.atomic_write`, but backs up a file that would be lost, and adds the new one to the manifest.

    Args:
        path: The output file.
        is_named: Whether the user named this very file. An "unknown" one then gets no backup, and other
            hard links to it get the new contents too.
    """
    if files.is_stream(path):
        yield path
        return
    files.remove_temporary_files(path)
    with files.atomic_write(path, keep_hard_links=is_named) as temporary_path:
        yield temporary_path
        new_hash = _hash_file(temporary_path)
        _back_up_edits(path, [new_hash], includes_unknown=not is_named)
        with _open_manifest(path, "ab") as manifest:
            manifest.write(_format_entry(path, new_hash))


@contextlib.contextmanager
def open_appender(path: Path, text: str, earlier_text: str = "") -> Iterator[Callable[[str], None]]:
    """Makes `path` hold `text`, and yields a function that appends to it, unbuffered.

    The manifest is updated with each append, so what a killed process leaves is an unedited output.

    Args:
        path: The output file, which is written in place. Anything but an unedited output is backed up.
        text: Its initial contents.
        earlier_text: What a release without manifests wrote to it, which needs no backup either.
    """
    if files.is_stream(path):
        with path.open("ab", buffering=0) as stream:
            files.append_bytes(stream, text.encode())
            yield lambda text: files.append_bytes(stream, text.encode())
        return
    data = text.encode()
    digest = hashlib.sha256(data)
    _back_up_edits(path, [digest.hexdigest(), hashlib.sha256(earlier_text.encode()).hexdigest()])
    with _open_manifest(path, "ab") as manifest:
        entry_size = manifest.write(_format_entry(path, digest.hexdigest()))
        entry_offset = manifest.tell() - entry_size
    kept_size = len(data) if files.read_start(path, len(data)) == data else 0
    with path.open("ab", buffering=0) as file, _open_manifest(path, "r+b") as manifest:
        if file.tell() > kept_size:
            file.truncate(file.seek(kept_size))
        files.append_bytes(file, data[kept_size:])

        def append_text(text: str) -> None:
            files.append_bytes(file, text.encode())
            digest.update(text.encode())
            manifest.seek(entry_offset)
            manifest.write(digest.hexdigest().encode())

        yield append_text


def write_text(path: Path, text: str) -> None:
    """Writes `text` in UTF-8 through `replace_file`."""
    with replace_file(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def remove_file(path: Path) -> None:
    """Deletes `path` if it is an unedited output."""
    if get_status(path) == "unedited":
        path.unlink()


def back_up_file(path: Path, cause: str) -> None:
    """Copies `path` to an unused NAME.bak with the same permissions. `cause` is a clause of the message."""
    backup_path = files.find_unused_path(f"{path}.bak", "")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}, which {cause}: its directory does not allow a backup")
    with files.atomic_write(backup_path, like=path) as temporary_path:
        shutil.copyfile(path, temporary_path)
    logger.warning(f"replacing {path}, which {cause}: its contents are kept in {backup_path}")


def _back_up_edits(path: Path, safe_hashes: list[str], includes_unknown: bool = True) -> None:
    """Backs up `path` unless it is an unedited output, or has one of `safe_hashes`."""
    status = get_status(path)
    may_be_edited = status == "edited" or (status == "unknown" and includes_unknown)
    if may_be_edited and _hash_file(path) not in safe_hashes:
        back_up_file(path, "was edited" if status == "edited" else "may have been edited")


def _open_manifest(path: Path, mode: str) -> BinaryIO:
    """Opens the manifest of `path`, or a buffer if it cannot be written. `path` is then never "unedited"."""
    manifest_path = _get_manifest_path(path)
    with contextlib.suppress(OSError):  # In a shared directory, it may be another user's.
        if not manifest_path.is_symlink():
            return cast(BinaryIO, manifest_path.open(mode, buffering=0))
    return io.BytesIO()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_manifest_path(path: Path) -> Path:
    return Path(os.path.realpath(path)).with_name(MANIFEST_NAME)


def _format_entry(path: Path, content_hash: str) -> bytes:
    name = urllib.parse.quote(os.fsencode(os.path.basename(os.path.realpath(path))))
    return f"{content_hash} {name}\n".encode()
