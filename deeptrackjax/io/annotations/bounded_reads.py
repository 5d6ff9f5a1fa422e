"""Streams annotation files and archive members, within limits that bound the memory and time to read them."""

import contextlib
import functools
import io
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple
from xml.parsers import expat

from deeptrackjax.core.errors import InputError

MAX_FILE_BYTES = 2**28  # After decompression.
MAX_COMPRESSION_RATIO = 400  # Repeated bytes reach 1000.
MAX_KEYFRAMES = 1_000_000
MAX_LINES = 2_000_000
MAX_LINE_LENGTH = 2**16
MAX_XML_ELEMENTS = 5_000_000
MAX_XML_DEPTH = 32
MAX_XML_NAMES = 1000  # Distinct names of elements and attributes, which the parser stores.
MAX_XML_TAG_BYTES = 2**22
XML_CHUNK_BYTES = 2**20
# Takes the tags from the root to an element, and its attributes. It may return a callback for its text.
ElementHandler = Callable[[list[str], dict[str, str]], Callable[[str], None] | None]


class AnnotationStream(NamedTuple):
    """An open file, or an open member of an archive."""

    file: IO[bytes]
    location: str  # Names it in errors.


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[AnnotationStream]:
    """Opens the regular file at `path`, unless it is too large."""
    if not path.is_file():
        raise InputError(f"cannot read {path}: no such file")
    _check_size(path.stat().st_size, str(path))
    with path.open("rb") as file:
        yield AnnotationStream(file, str(path))


@contextlib.contextmanager
def open_member(archive: zipfile.ZipFile, pattern: str) -> Iterator[AnnotationStream | None]:
    """Opens the one file in `archive` whose name matches the glob `pattern`. Yields None if there is none."""
    members = [member for member in archive.infolist() if PurePosixPath(member.filename).match(pattern)]
    if not members:
        yield None
        return
    if len(members) > 1:
        raise InputError(f"{archive.filename} contains both {members[0].filename} and {members[1].filename}")
    member, location = members[0], f"{archive.filename}, {members[0].filename}"
    # With other methods, zipfile does not limit the output of one read.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{location} has a compression method other than Deflate: create the archive again")
    _check_size(member.file_size, location)
    if member.file_size > MAX_COMPRESSION_RATIO * member.compress_size:
        raise InputError(f"{location} is past the limit of a compression ratio of {MAX_COMPRESSION_RATIO}")
    with archive.open(member) as file:
        yield AnnotationStream(file, location)


def iterate_lines(stream: AnnotationStream) -> Iterator[tuple[int, str]]:
    """Yields the number and the stripped text of each line of the UTF-8 `stream` that is not blank."""
    with io.TextIOWrapper(stream.file, "utf-8-sig") as text:
        try:
            for number, line in enumerate(iter(functools.partial(text.readline, MAX_LINE_LENGTH), ""), 1):
                if number > MAX_LINES or len(line) == MAX_LINE_LENGTH:
                    raise InputError(
                        f"{stream.location} is past the limit of {MAX_LINES:,} lines "
                        f"of {MAX_LINE_LENGTH:,} characters"
                    )
                if line := line.strip():
                    yield number, line
        except UnicodeDecodeError as error:
            raise InputError(f"{stream.location} is not UTF-8 text: save it as UTF-8") from error


def parse_xml(stream: AnnotationStream, handle_element: ElementHandler) -> None:
    """Calls `handle_element` for each start tag in `stream`, without building the document's tree."""
    path, element_count, byte_count = list[str](), 0, 0
    text, text_callback = "", None

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        nonlocal element_count, text, text_callback
        element_count += 1
        path.append(tag)
        if len(path) > MAX_XML_DEPTH:
            raise InputError(f"{stream.location} is past the limit of {MAX_XML_DEPTH} levels of elements")
        if text_callback := handle_element(path, attributes):
            text, parser.CharacterDataHandler = "", add_text

    def add_text(part: str) -> None:
        nonlocal text
        text = (text + part)[:MAX_LINE_LENGTH]

    def end_element(_: str) -> None:
        nonlocal text_callback
        path.pop()
        if text_callback:
            text_callback(text.strip())
            text_callback = parser.CharacterDataHandler = None

    def reject_doctype(*_: object) -> None:
        raise InputError(f"{stream.location} has a DOCTYPE, whose entities are not supported: remove it")

    parser = expat.ParserCreate()
    parser.buffer_text, parser.StartDoctypeDeclHandler = True, reject_doctype
    parser.StartElementHandler, parser.EndElementHandler = start_element, end_element
    try:
        while chunk := stream.file.read(XML_CHUNK_BYTES):
            parser.Parse(chunk)
            byte_count += len(chunk)
            for count, limit, unit in [
                (element_count, MAX_XML_ELEMENTS, "elements"),
                (len(parser.intern), MAX_XML_NAMES, "names of elements and attributes"),
                (byte_count - parser.CurrentByteIndex, MAX_XML_TAG_BYTES, "bytes in one tag or comment"),
            ]:
                if count > limit:
                    raise InputError(f"{stream.location} is past the limit of {limit:,} {unit}")
        parser.Parse(b"", True)
    except InputError:
        raise
    except (expat.ExpatError, LookupError, ValueError) as error:  # The last two are for its encoding.
        raise InputError(f"{stream.location} is not valid XML: {error}") from error


def check_keyframe_count(count: int, location: str) -> None:
    """Raises `InputError` if the file that `location` names has more than `MAX_KEYFRAMES`."""
    if count > MAX_KEYFRAMES:
        raise InputError(f"{location} is past the limit of {MAX_KEYFRAMES:,} keyframes")


def _check_size(byte_count: int, location: str) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise InputError(f"{location} is past the limit of {MAX_FILE_BYTES >> 20} MiB")
