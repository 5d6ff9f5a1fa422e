"""Downloading OTB sequences. Each is added atomically, and existing files are never modified."""

import contextlib
import shutil
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from deeptrackjax.core.errors import InputError
from deeptrackjax.io import datasets
from deeptrackjax.io.http_transfer import NetworkError, download_zip
from deeptrackjax.io.video.frames import MessageCallback

STAGING_DIRECTORY_NAME = ".deeptrackjax-download"  # Hidden, so that it is not read as part of the dataset.
MAX_CONSECUTIVE_NETWORK_ERRORS = 2  # One may concern a single archive. More suggest that the server is down.
MAX_REPORTED_FAILURES = 3
MAX_ARCHIVE_BYTES = 2**31  # Both as downloaded and as extracted.
MAX_ARCHIVE_MEMBERS = 20_000
# zipfile limits these methods to a member's declared size. With others its memory use is unbounded.
ALLOWED_COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
ENCRYPTED_FLAG = 0x1


def download_sequences(names: Iterable[str], root: Path, base_url: str, notify: MessageCallback) -> list[str]:
    """Downloads the sequences that a dataset lacks, and returns their names.

    Failures are raised together at the end. Only consecutive network errors stop the remaining downloads.

    Args:
        names: The sequences.
        root: The dataset's directory, which is created if necessary.
        base_url: The URL under which each sequence is `NAME.zip`.
        notify: Receives one message for each sequence that is downloaded or already present.
    """
    root.mkdir(parents=True, exist_ok=True)
    existing_paths = {path.name.casefold(): path for path in root.iterdir()}
    downloaded_names, failures, network_error_count = [], [], 0
    try:
        for name in names:
            try:
                if path := existing_paths.get(name.casefold()):
                    _check_sequence(
                        path, f"{path} is not a complete sequence, and was left unchanged: move it"
                    )
                    notify(f"{name} is already present")
                else:
                    _download_sequence(name, root, f"{base_url.rstrip('/')}/{name}.zip")
                    downloaded_names.append(name)
                    notify(f"{name} is downloaded")
                    network_error_count = 0
            except InputError as error:
                failures.append(f"{name}: {error}")
                network_error_count += isinstance(error, NetworkError)
                if network_error_count == MAX_CONSECUTIVE_NETWORK_ERRORS:
                    break
    finally:
        # This removes only empty directories. The others contain a partial download to resume.
        for directory in *(root / STAGING_DIRECTORY_NAME).glob("*"), root / STAGING_DIRECTORY_NAME:
            with contextlib.suppress(OSError):
                directory.rmdir()
    if len(failures) > MAX_REPORTED_FAILURES:
        failures[MAX_REPORTED_FAILURES:] = [f"{len(failures) - MAX_REPORTED_FAILURES} more failed"]
    if failures:
        outcome = "no other sequence failed"
        if network_error_count == MAX_CONSECUTIVE_NETWORK_ERRORS:
            outcome = "any later sequences were not tried"
        raise InputError("; ".join([*failures, outcome]))
    return downloaded_names


def _download_sequence(name: str, root: Path, url: str) -> None:
    """Downloads, extracts and validates `url` in a staging directory, and then moves it to `root / name`."""
    staging_directory = root / STAGING_DIRECTORY_NAME / name
    staging_directory.mkdir(parents=True, exist_ok=True)
    archive_path = staging_directory / f"{name}.zip"
    try:
        is_resumed = download_zip(url, archive_path, MAX_ARCHIVE_BYTES)
        try:
            _install_sequence(archive_path, root / name)
        except InputError:
            if not is_resumed:
                raise
            archive_path.unlink()  # It may combine two versions of the file.
            download_zip(url, archive_path, MAX_ARCHIVE_BYTES)
            _install_sequence(archive_path, root / name)
    except NetworkError as error:
        if not archive_path.stat().st_size:
            shutil.rmtree(staging_directory)
        raise NetworkError(
            f"cannot download {url} ({error}): run this again to resume, or pass another --mirror"
        ) from error
    except InputError as error:
        shutil.rmtree(staging_directory)  # An invalid archive would only fail again.
        raise InputError(f"cannot use {url}, because {error}: pass another --mirror") from error
    shutil.rmtree(staging_directory)


def _install_sequence(archive_path: Path, directory: Path) -> None:
    """Extracts and validates the sequence of that name beside `archive_path`, and moves it to `directory`."""
    with tempfile.TemporaryDirectory(dir=archive_path.parent) as output_directory:
        _extract_zip(archive_path, Path(output_directory))
        extracted_directory = Path(output_directory, directory.name)
        _check_sequence(extracted_directory, f"the archive lacks {directory.name}'s frames or ground truth")
        extracted_directory.rename(directory)


def _check_sequence(directory: Path, message: str) -> None:
    """Raises `InputError(message)` if `directory` has no ground truth or the wrong number of frames."""
    try:
        for sequence in datasets.find_sequences(directory):
            sequence.read_frames()
    except InputError as error:
        raise InputError(message) from error


def _extract_zip(archive_path: Path, output_directory: Path) -> None:
    """Extracts into the empty `output_directory`, once every member has passed `_validate_member`."""
    try:
        with zipfile.ZipFile(archive_path) as archive:
            members = archive.infolist()
            total_bytes = sum(member.file_size for member in members)
            if len(members) > MAX_ARCHIVE_MEMBERS or total_bytes > MAX_ARCHIVE_BYTES:
                raise InputError(
                    f"the archive contains more than {MAX_ARCHIVE_MEMBERS} files "
                    f"or {MAX_ARCHIVE_BYTES / 2**30:g} GiB"
                )
            paths = [output_directory / _validate_member(member) for member in members]
            for member, path in zip(members, paths, strict=True):
                if not member.filename.endswith(("/", "\\")):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with archive.open(member) as source, path.open("xb") as target:
                        shutil.copyfileobj(source, target)
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError("the archive has two members with the same path") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError) as error:
        raise InputError(f"the reply is damaged or not a ZIP file ({error})") from error


def _validate_member(member: zipfile.ZipInfo) -> Path:
    """Returns a member's relative path, or raises `InputError` if it is unsafe to extract."""
    # Windows' rules recognize the roots and separators of both Windows and POSIX.
    path = PureWindowsPath(member.filename)
    description = f"the archive member {member.filename!r}"
    if path.anchor or ":" in member.filename or ".." in path.parts:
        raise InputError(f"{description} has a path outside the output directory")
    if member.header_offset < 0:  # zipfile would fail to seek there, with an `OSError`.
        raise zipfile.BadZipFile(f"{description} has a negative offset")
    if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
        raise InputError(f"{description} is a link or a device")
    if member.flag_bits & ENCRYPTED_FLAG or member.compress_type not in ALLOWED_COMPRESSION_METHODS:
        raise InputError(f"{description} is encrypted, or uses a compression method other than Deflate")
    return Path(*path.parts)
