"""Downloads one ZIP file over HTTP, and resumes broken transfers with range requests.

It does not detect that the file changed between two requests. The archive's checksums do.
"""

import re
import time
import zipfile
from http import HTTPStatus
from pathlib import Path

import requests
import urllib3
from tqdm import tqdm

from deeptrackjax.core.errors import InputError

TIMEOUT_SECONDS = 30  # Without receiving a byte.
MAX_REQUESTS = 200  # For one file.
RETRY_DELAYS_SECONDS = 1, 2, 4, 8  # After each of the consecutive requests that make no progress.
MAX_RETRY_AFTER_SECONDS = 60
CHUNK_BYTES = 2**16
RETRIED_STATUSES = 408, 429, 500, 502, 503, 504
ZIP_SIGNATURE = b"PK\x03\x04"


class NetworkError(InputError):
    """A download failed after its retries, and a later one can resume it."""


def download_zip(url: str, path: Path, max_bytes: int) -> bool:
    """Downloads `url` to `path`, after any bytes already there. Returns whether the transfer was resumed.

    Raises `InputError` if the server refuses the request or sends over `max_bytes`, or else `NetworkError`.
    """
    path.touch()
    largest_size, stall_count = path.stat().st_size, 0
    with tqdm(desc=path.name, unit="B", unit_scale=True, leave=False, disable=None) as progress_bar:
        for _ in range(MAX_REQUESTS):
            previous_size = path.stat().st_size
            try:
                return _request_remainder(url, path, max_bytes, progress_bar) > 0
            except (requests.RequestException, urllib3.exceptions.HTTPError, NetworkError) as error:
                last_error = error
            # A server that ignores Range restarts from 0, so only a new largest size resets the count.
            if (size := path.stat().st_size) > largest_size:
                largest_size, stall_count = size, 0
            elif size <= previous_size:
                if stall_count == len(RETRY_DELAYS_SECONDS):
                    break
                time.sleep(max(RETRY_DELAYS_SECONDS[stall_count], _get_retry_after_seconds(last_error)))
                stall_count += 1
    raise NetworkError(" ".join(str(last_error).split())) from last_error


def _request_remainder(url: str, path: Path, max_bytes: int, progress_bar: tqdm) -> int:
    """Requests the bytes that `path` lacks, and returns the offset that the server sent them from."""
    size = path.stat().st_size
    # A range counts encoded bytes, so compression in transit would prevent resuming.
    headers = {"User-Agent": "deeptrackjax", "Accept-Encoding": "identity"}
    headers |= {"Range": f"bytes={size}-"} if size else {}
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        offset, total_bytes = _get_byte_range(response)
        with path.open("r+b") as file:
            if offset is None or offset > size:
                file.truncate(0)
                raise NetworkError("the server sent another byte range than the requested one")
            file.truncate(size := file.seek(offset))
            progress_bar.total = total_bytes
            # Unlike `iter_content`, `read1` does not discard the bytes that precede a disconnection.
            while chunk := response.raw.read1(CHUNK_BYTES, decode_content=True):
                if max(size := size + len(chunk), total_bytes or 0) > max_bytes:
                    raise InputError(f"the archive is larger than {max_bytes / 2**30:g} GiB")
                file.write(chunk)
                progress_bar.update(size - progress_bar.n)
    is_truncated = _is_truncated_zip(path) if total_bytes is None else size < total_bytes
    if is_truncated:
        raise NetworkError(f"the transfer ended after {size} bytes")
    return offset


def _get_byte_range(response: requests.Response) -> tuple[int | None, int | None]:
    """Returns the body's offset in the file and the file's size, each None if unknown, or raises."""
    status, headers = response.status_code, response.headers
    is_encoded = headers.get("Content-Encoding", "identity") != "identity"
    if status == HTTPStatus.OK:
        return 0, None if is_encoded else response.raw.length_remaining
    if status in (HTTPStatus.PARTIAL_CONTENT, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):
        match = re.fullmatch(r"bytes (\d{1,18})-\d+/(?:(\d{1,18})|\*)", headers.get("Content-Range", ""))
        if not match or is_encoded:
            return None, None
        return int(match[1]), int(match[2]) if match[2] else None
    message = f"the server replied {status} {response.reason}"
    if status in RETRIED_STATUSES:
        raise requests.HTTPError(message, response=response)
    raise InputError(message)


def _is_truncated_zip(path: Path) -> bool:
    """Without a declared size, a broken transfer looks like the end of the reply."""
    with path.open("rb") as file:
        return ZIP_SIGNATURE.startswith(file.read(len(ZIP_SIGNATURE))) and not zipfile.is_zipfile(file)


def _get_retry_after_seconds(error: Exception) -> float:
    """Returns the delay that the reply in `error` asks for, or else 0."""
    response = getattr(error, "response", None)
    value = "" if response is None else response.headers.get("Retry-After", "")
    return min(float(value), MAX_RETRY_AFTER_SECONDS) if value.isdecimal() else 0
