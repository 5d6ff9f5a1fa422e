"""The `download` command, against a loopback server. Every invocation passes --mirror."""

import gzip
import http.server
import io
import stat
import threading
import types
import zipfile

import pytest

from deeptrackjax.io import datasets, downloads, http_transfer, otb

FRAME, ROW = b"P5 1 1 255 \x07", "1,2,3,4\n"


def make_archive(name, extra_members=(), compression=zipfile.ZIP_STORED):
    """Returns the bytes of a ZIP file with a one-frame sequence and `extra_members`, as (name, data)."""
    buffer = io.BytesIO()
    members = [(f"{name}/img/", ""), (f"{name}/img/0001.pgm", FRAME), (f"{name}/groundtruth_rect.txt", ROW)]
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for member, data in *members, *extra_members:
            archive.writestr(member, data)
    return buffer.getvalue()


def make_symlink_member(name):
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


class ArchiveHandler(http.server.BaseHTTPRequestHandler):
    """Serves `server.archives`. `server.replies` has the options of each reply, and the last repeats."""

    def do_GET(self):
        name = self.path.removeprefix("/seq/").removesuffix(".zip")
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        self.server.requests.append((name, start))
        replies = self.server.replies
        options = replies.pop(0) if len(replies) > 1 else replies[0]
        self.send_archive(**{"data": self.server.archives.get(name), "start": start} | options)

    def send_archive(self, data, start, stop=None, byte_count=None, has_length=True, status=None, headers=()):
        """Announces `data[start:stop]`, and disconnects after `byte_count` bytes."""
        if data is None or start >= len(data):
            return self.send_error(416 if data else 404)
        body = data[start:stop]
        self.send_response(status or (206 if start or stop else 200))
        if has_length:
            self.send_header("Content-Length", len(body))
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(data)}")
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body[:byte_count])

    def log_message(self, *arguments):
        pass


ARCHIVES = {name: make_archive(name) for name in otb.ALL_SEQUENCES}


@pytest.fixture
def retry_delays(monkeypatch):
    """Records the delays between retries, in place of sleeping."""
    recorded_delays = []
    monkeypatch.setattr(http_transfer, "time", types.SimpleNamespace(sleep=recorded_delays.append))
    return recorded_delays


@pytest.fixture
def archive_server(monkeypatch, retry_delays):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ArchiveHandler) as archive_server:
        archive_server.archives, archive_server.requests, archive_server.replies = dict(ARCHIVES), [], [{}]
        archive_server.handle_error = lambda *arguments: None  # The client may disconnect.
        threading.Thread(target=archive_server.serve_forever, args=[0.01]).start()
        yield archive_server
        archive_server.shutdown()


@pytest.fixture
def root(tmp_path):
    return tmp_path / "my data"


@pytest.fixture
def command(archive_server, root):
    return "download", "otb", root, f"--mirror=http://127.0.0.1:{archive_server.server_port}/seq/"


def test_default_is_the_paper_sequences_and_present_ones_are_skipped(run_cli, command, root, archive_server):
    assert run_cli(*command)[0] == 0
    expected_names = set(otb.PAPER_SEQUENCES)
    assert {sequence.name for sequence in datasets.find_sequences(root)} == expected_names
    assert {path.name for path in root.iterdir()} == expected_names
    archive_server.requests.clear()
    status, output, _ = run_cli(*command, "--sequences=all,jogging.2")
    assert status == 0 and "79 downloaded, 19 already present" in output
    assert sorted(name for name, _ in archive_server.requests) == sorted(
        set(otb.ALL_SEQUENCES) - expected_names
    )


BLOB = bytes(range(256)) * 8
ARCHIVE = make_archive("Deer", [("Deer/blob", BLOB)])
OLD_ARCHIVES = {
    name: make_archive("Deer", [("Deer/blob", bytes(size))])
    for name, size in {"same size": len(BLOB), "smaller": 1000, "larger": 9000}.items()
}
# The replies, and the offsets that the client must request.
TRANSFERS = {
    "many disconnections": ([{"byte_count": 200}], list(range(0, len(ARCHIVE), 200))),
    "no declared size": ([{"byte_count": 900, "has_length": False}, {}], [0, 900]),
    "limited range": ([{"stop": 900}, {}], [0, 900]),
    "range ignored": ([{"byte_count": 900}, {"start": 0, "byte_count": 500}, {"start": 0}], [0, 900, 500]),
    "range ignored once": (
        [{"byte_count": 2000}, {"start": 0, "byte_count": 200}, {"byte_count": 200}],
        [0, 2000, *range(200, len(ARCHIVE), 200)],
    ),
    "earlier range": ([{"byte_count": 900}, {"start": 800}], [0, 900]),
    "later range": ([{"byte_count": 900}, {"start": 950}, {}], [0, 900, 0]),
    "server error": ([{"byte_count": 900}, {"status": 503}, {}], [0, 900, 900]),
    "compressed": ([{"data": gzip.compress(ARCHIVE), "headers": [("Content-Encoding", "gzip")]}], [0]),
    "past the new end": ([{"data": OLD_ARCHIVES["larger"], "byte_count": 8000}, {}], [0, 8000, 0]),
} | {
    f"changed from {name}": ([{"data": data, "byte_count": 900}, {}], [0, 900, 0])
    for name, data in OLD_ARCHIVES.items()
}


@pytest.mark.parametrize(("replies", "offsets"), TRANSFERS.values(), ids=TRANSFERS)
def test_broken_transfer_completes_in_one_command(run_cli, command, root, archive_server, replies, offsets):
    archive_server.archives["Deer"], archive_server.replies = ARCHIVE, list(replies)
    assert run_cli(*command, "--sequences=Deer")[0] == 0
    assert [offset for _, offset in archive_server.requests] == offsets and (
        root / "Deer/blob"
    ).read_bytes() == BLOB
    assert [path.name for path in root.iterdir()] == ["Deer"]


def test_retries_are_bounded_and_the_next_command_resumes(
    run_cli, command, root, archive_server, retry_delays
):
    archive_server.archives["Deer"], archive_server.replies = ARCHIVE, [{"start": 0, "byte_count": 100}]
    status, _, errors = run_cli(*command, "--sequences=Deer,Fish,Boy")
    assert status == 1 and "run this again to resume" in errors and "later sequences were not tried" in errors
    assert [name for name, _ in archive_server.requests] == ["Deer"] * 6 + ["Fish"] * 6 and retry_delays == [
        1,
        2,
        4,
        8,
    ] * 2
    assert [path.name for path in root.iterdir()] == [downloads.STAGING_DIRECTORY_NAME]
    archive_server.replies = [{}]
    assert run_cli(*command, "--sequences=Deer")[0] == 0
    assert archive_server.requests[-1] == ("Deer", 100) and (root / "Deer/blob").read_bytes() == BLOB


def test_request_count_is_bounded_despite_progress(assert_cli_error, command, archive_server, monkeypatch):
    monkeypatch.setattr(http_transfer, "MAX_REQUESTS", 9)
    archive_server.replies = [{"byte_count": 1}]
    assert_cli_error("cannot download", *command, "--sequences=Deer")
    assert len(archive_server.requests) == 9


def test_retry_after_is_obeyed_up_to_a_limit(run_cli, command, archive_server, retry_delays):
    archive_server.replies = [
        *({"status": 429, "headers": [("Retry-After", value)]} for value in (20, 9999, "x")),
        {},
    ]
    assert run_cli(*command, "--sequences=Deer")[0] == 0 and retry_delays == [20, 60, 4]


@pytest.mark.parametrize(
    "replies", [[{"status": 404}], [{"status": 403}], [{"data": b"<html>"}], [{"status": 503}] * 5]
)
def test_unavailable_sequence_does_not_stop_the_others(run_cli, command, root, archive_server, replies):
    archive_server.replies = [*replies, {}]
    status, _, errors = run_cli(*command, "--sequences=DragonBaby,Dudek")
    assert status == 1 and f"{archive_server.server_port}/seq/DragonBaby.zip" in errors
    assert "no other sequence failed" in errors and [path.name for path in root.iterdir()] == ["Dudek"]


def test_default_address_is_the_internet_archive():
    assert otb.BASE_URL.startswith("https://web.archive.org/web/2016id_/http://cvlab.hanyang.ac.kr/")


def test_existing_files_are_not_modified(run_cli, command, root, archive_server):
    (root / "deer").mkdir(parents=True)
    for name in "deer/notes.txt", "Fish.zip", "Fish.txt":
        (root / name).write_text("local")
    existing_files = read_files(root)
    archive_server.archives["Fish"] = make_archive(
        "Fish", [("Fish.txt", "remote"), ("deer/notes.txt", "remote")]
    )
    del archive_server.archives["Boy"]
    status, _, errors = run_cli(*command, "--sequences=Deer,Boy,Fish")
    assert status == 1
    assert "deer is not a complete sequence" in errors and "Boy.zip, because the server replied 404" in errors
    new_files = {"Fish/img/0001.pgm": FRAME, "Fish/groundtruth_rect.txt": ROW.encode()}
    assert read_files(root) == existing_files | new_files


INVALID_ARCHIVES = {
    "parent path": (make_archive("Deer", [("Deer/../../../../x", "")]), "outside the output directory"),
    "backslash": (make_archive("Deer", [("..\\x", "")]), "outside the output directory"),
    "absolute path": (make_archive("Deer", [("/dev/null/x", "")]), "outside the output directory"),
    "drive letter": (make_archive("Deer", [("C:x", "")]), "outside the output directory"),
    "symlink": (make_archive("Deer", [(make_symlink_member("Deer/x"), "..")]), "is a link"),
    "duplicate path": (make_archive("Deer", [("Deer/img", "")]), "two members with the same path"),
    "zip bomb": (make_archive("Deer", [("Deer/x", bytes(10**6))], zipfile.ZIP_DEFLATED), "more than"),
    "too many members": (make_archive("Deer", [(f"Deer/{index}", "") for index in range(20)]), "more than"),
    "bzip2": (make_archive("Deer", compression=zipfile.ZIP_BZIP2), "other than Deflate"),
    "too large": (bytes(10**6), "is larger than"),
    "html": (b"<html>Moved</html>", "/seq/Deer.zip, because the reply is damaged or not a ZIP file"),
    "bad checksum": (make_archive("Deer").replace(b"1,2,3,4", b"1,2,3,5"), "damaged"),
    "wrong sequence": (make_archive("Fish"), "lacks Deer's frames"),
    "extra frame": (make_archive("Deer", [("Deer/img/0002.pgm", FRAME)]), "lacks Deer's frames"),
}


@pytest.mark.parametrize(("data", "message"), INVALID_ARCHIVES.values(), ids=INVALID_ARCHIVES)
def test_invalid_archive_leaves_no_files(
    assert_cli_error, command, archive_server, root, tmp_path, monkeypatch, data, message
):
    monkeypatch.setattr(downloads, "MAX_ARCHIVE_BYTES", 10**5)
    monkeypatch.setattr(downloads, "MAX_ARCHIVE_MEMBERS", 20)
    archive_server.archives["Deer"] = data
    assert_cli_error(message, *command, "--sequences=Deer")
    assert list(tmp_path.rglob("*")) == [root]


def test_invalid_arguments_are_rejected_before_any_request(assert_cli_error, command, archive_server, root):
    assert_cli_error("OTB has no sequence '../Deer'", *command, "--sequences=Deer,../Deer")
    assert_cli_error("only otb", "download", "lasot", *command[2:])
    assert_cli_error("must start with http", *command[:3], f"--mirror={root}")
    assert not archive_server.requests and not root.exists()


def test_missing_dataset_error_suggests_the_download_command(
    assert_cli_error, run_cli, command, root, tmp_path
):
    report_command = "report", tmp_path, f"--dataset={root}", f"--out={tmp_path}"
    hint = f"deeptrackjax download otb '{root}'"
    assert_cli_error(hint, *report_command)
    root.mkdir()
    assert_cli_error(hint, *report_command)
    run_cli(*command, "--sequences=Deer")
    assert_cli_error(f"{hint} --sequences=Jogging,Boy\n", *report_command, "--sequences=Jogging-1,Deer,boy")
