"""Output files: validating their paths, and writing them so that readers never see a partial write."""

import contextlib
import io
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from deeptrackjax.core.errors import InputError

DESCRIPTOR_PATTERN = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+")


def find_unused_path(stem: str, suffix: str) -> Path:
    """Returns the first of `{stem}{suffix}`, `{stem}1{suffix}` and so on that does not exist."""
    candidates = (Path(f"{stem}{index or ''}{suffix}") for index in itertools.count())
    return next(path for path in candidates if not os.path.lexists(path))


def check_writable(path: Path, *input_paths: Path) -> None:
    """Raises `InputError` if `path` cannot be written or is one of `input_paths`. It modifies nothing."""
    exists = path.exists()
    for input_path in input_paths:
        if input_path.exists():
            is_same_file = exists and path.samefile(input_path)
        else:
            is_same_file = path.resolve() == input_path.resolve()
        if is_same_file:
            raise InputError(f"cannot write {path}: that would overwrite {input_path}")
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a directory")
    directory = Path(os.path.realpath(path)).parent if path.is_symlink() and not exists else path.parent
    if not directory.is_dir():
        raise InputError(f"cannot write {path}: there is no directory {directory}")
    if not os.access(path if exists else directory, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied")


def check_directory_writable(directory: Path) -> None:
    """Raises `InputError` if `directory` is neither writable nor can be created."""
    existing_path = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not existing_path.is_dir():
        raise InputError(f"cannot write to {directory}: {existing_path} is not a directory")
    if not os.access(existing_path, os.W_OK):
        raise InputError(f"cannot write to {directory}: permission denied")


def read_start(path: Path, size: int = 4096) -> bytes:
    """Returns up to `size` bytes from the start of `path`, or none unless it is a regular file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)


def is_stream(path: Path) -> bool:
    """Returns whether `path` is a device, a pipe or a file descriptor, which cannot be replaced."""
    return (path.exists() and not path.is_file()) or bool(DESCRIPTOR_PATTERN.fullmatch(os.path.abspath(path)))


@contextlib.contextmanager
def atomic_write(path: Path, like: Path | None = None, keep_hard_links: bool = False) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds and is deleted otherwise.

    Args:
        path: The file to write. A symbolic link is followed.
        like: The file whose permissions it gets, if that exists. By default it keeps its own.
        keep_hard_links: Whether a file with several hard links is overwritten in place, so not atomically.
    """
    if is_stream(path):
        yield path
        return
    target, like = Path(os.path.realpath(path)), like or path
    temporary_path = target.with_name(f".{target.stem}.{os.getpid()}.part{path.suffix}")
    try:
        temporary_path.unlink(missing_ok=True)
        temporary_path.touch(0o600 if like.exists() else 0o666, exist_ok=False)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if keep_hard_links and target.exists() and target.stat().st_nlink > 1:
            shutil.copyfile(temporary_path, target)
        else:
            _copy_permissions(like, temporary_path)
            temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(path: Path) -> None:
    """Deletes the temporary files that killed processes left while they were in `atomic_write(path)`."""
    target = Path(os.path.realpath(path))
    pattern = re.compile(rf"\.{re.escape(target.stem)}\.\d+\.part{re.escape(path.suffix)}")
    for temporary_path in target.parent.glob(".*.part*"):
        if pattern.fullmatch(temporary_path.name):
            temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Atomically replaces the contents of `path` with `text`, in UTF-8."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def append_bytes(file: io.FileIO, data: bytes) -> None:
    """Appends `data` to the unbuffered `file`. A write that fails is rolled back."""
    written_count = 0
    try:
        while written_count < len(data):
            written_count += file.write(data[written_count:])
    except OSError as error:
        if written_count and file.seekable():
            file.truncate(file.tell() - written_count)
        error.filename = str(file.name)
        raise


def _copy_permissions(source: Path, destination: Path) -> None:
    """Gives `destination` the group, mode, ACL and owner of `source`. It stops at the first that fails."""
    with contextlib.suppress(OSError):
        source_status, status = source.stat(), destination.stat()
        if source_status.st_gid != status.st_gid:  # First, since the mode must not apply to another group.
            os.chown(destination, -1, source_status.st_gid)
        shutil.copystat(source, destination)
        os.utime(destination, ns=(status.st_atime_ns, status.st_mtime_ns))
        if source_status.st_uid != status.st_uid:
            os.chown(destination, source_status.st_uid, -1)
