"""Recognizing the name of a stream, and hiding the credentials in a URL."""

import re
from pathlib import Path

STANDARD_INPUT = "/dev/stdin"
URL_PATTERN = re.compile(r"(?P<scheme>[a-z][a-z0-9+]+)://(?P<authority>[^/?#]*)(?P<rest>.*)", re.I | re.S)


class StreamName(str):
    """A stream's name without credentials, which is safe in messages and files. `url` is the whole name."""

    url: str


def normalize_name(name: str) -> str:
    """Returns a `StreamName` for "-" or a URL, and any other `name` unchanged."""
    match = URL_PATTERN.fullmatch(name)
    if isinstance(name, StreamName) or not (match or name == "-"):
        return name
    safe_name = STANDARD_INPUT
    if match:
        scheme, authority, rest = match.groups()
        # Tokens are in the query or other parameters, and RTMP's stream key is in the path.
        path = "" if scheme.lower().startswith("rtmp") else re.split(r"[?#;&=\s]", rest)[0]
        # An unescaped password can contain "/", so it may extend to any later "@".
        safe_name = f"{scheme}://{'...' if '@' in rest else authority.rpartition('@')[2] + path}"
    stream_name = StreamName(safe_name)
    stream_name.url = name
    return stream_name


def is_stream(name: str) -> bool:
    """Returns whether `name`, a result of `normalize_name`, refers to a stream."""
    if isinstance(name, StreamName):
        return True
    return Path(name).is_fifo() or (name == STANDARD_INPUT and not Path(name).is_file())
