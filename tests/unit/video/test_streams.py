"""Tracking standard input, named pipes and URLs, and refusing playlists."""

import contextlib
import functools
import http.server
import os
import threading
import traceback

import numpy as np
import pytest

import deeptrackjax
from deeptrackjax import InputError
from deeptrackjax.io.video import sources, stream_names, streams
from tests.helpers import STUB_TRACKER
from tests.unit.video.helpers import av, decode_numbers, encode_video, make_numbered_frames, read_frames

pytestmark = pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")

TRACK_FLAGS = f"--tracker={STUB_TRACKER}", "--box=8,8,16,16"
PLAYLIST = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"


@pytest.fixture(scope="module")
def clip_path(tmp_path_factory, write_video):
    """A second of video with audio. Its directory is served by `server_url`."""
    return write_video(tmp_path_factory.mktemp("served") / "clip.ts", make_numbered_frames(25), sound="aac")


@pytest.fixture(scope="module")
def server_url(clip_path):
    class QuietHandler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    handler = functools.partial(QuietHandler, directory=clip_path.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://user:secret@127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def make_pipe(tmp_path):
    """Returns a function that writes bytes to a new named pipe. With `stalls`, the pipe stays open."""
    test_finished = threading.Event()

    def write_pipe(path, data, stalls):
        with contextlib.suppress(BrokenPipeError), open(path, "wb", buffering=0) as file:
            file.write(data)
            test_finished.wait(60 if stalls else 0)

    def start_writer(data, stalls=False):
        os.mkfifo(path := tmp_path / "pipe")
        threading.Thread(target=write_pipe, args=(path, data, stalls), daemon=True).start()
        return path

    yield start_writer
    test_finished.set()


@contextlib.contextmanager
def redirect_standard_input(path):
    saved_descriptor = os.dup(0)
    with open(path, "rb") as file:
        os.dup2(file.fileno(), 0)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, 0)
        os.close(saved_descriptor)


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
def test_standard_input_is_tracked_like_the_file(run_cli, make_pipe, clip_path, name):
    flags = *TRACK_FLAGS, "--start=0.2s", "--correct=9,9,16,16@10", "--end=0.8s"
    with redirect_standard_input(make_pipe(clip_path.read_bytes())):
        status, rows, _ = run_cli("track", name, *flags)
    assert status == 0 and rows.count("\n") > 10 and rows == run_cli("track", clip_path, *flags)[1]


def test_python_tracks_a_named_pipe(make_pipe, clip_path):
    assert (
        len(list(deeptrackjax.track(make_pipe(clip_path.read_bytes()), [8, 8, 16, 16], STUB_TRACKER))) == 25
    )


def test_url_is_rendered_with_audio_and_without_its_credentials(run_cli, tmp_path, server_url):
    outputs = f"--out={tmp_path}", f"--render={tmp_path}/{{name}}.mp4"
    urls = f"{server_url}/clip.ts?token=secret", f"{server_url}/missing.ts?token=secret"
    _, _, errors = run_cli("track", *urls, *TRACK_FLAGS, *outputs)
    assert "404" in errors and "1 of 2 inputs failed" in errors and "secret" not in errors
    assert not any(b"secret" in path.read_bytes() or "secret" in path.name for path in tmp_path.iterdir())
    assert len(read_frames(tmp_path / "clip.mp4")) == 25
    with av.open(tmp_path / "clip.mp4") as container:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    assert len(samples) / 48000 == pytest.approx(1, abs=0.05) and samples[-4000:].max() > 0.3


def test_traceback_has_no_credentials(server_url):
    with pytest.raises(InputError, match="404") as error:
        read_frames(f"{server_url}/missing.ts")
    assert "secret" not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    ("url", "expected_name"),
    [
        ("rtsp://user:p@ss@host:554/live", "rtsp://host:554/live"),
        ("rtsp://user:pa/ss@host/live", "rtsp://..."),
        ("rtsp://host/user=admin_password=secret", "rtsp://host/user"),
        ("https://host/a.mp4?signature=secret", "https://host/a.mp4"),
        ("rtmp://host/live/secret", "rtmp://host"),
    ],
)
def test_name_hides_credentials(url, expected_name):
    name = stream_names.normalize_name(url)
    assert (name, name.url) == (expected_name, url)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--backward", "save it to a file for --backward"),
        ("--resume", "save it to a file for --resume"),
        ("--box=1,1,9,9@0.5s", "a frame number in place of 1,1,9,9@0.5s"),
        ("--correct=@5", "a frame number in place of @5"),
        ("--boxes=times.csv", "a frame number, not a time"),
        ("--render={folder}/a.mp4", "has no {folder}"),
        ("--render=a.png", "must end in"),
    ],
)
def test_bad_flag_leaves_the_stream_unread(assert_cli_error, make_pipe, tmp_path, monkeypatch, flag, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "times.csv").write_text("time,x,y,w,h\n0.5,1,1,9,9\n")
    pipe = make_pipe(b"video")
    with open(pipe, "rb") as reader:
        assert_cli_error(message, "track", pipe, *TRACK_FLAGS, "--out=a.csv", flag)
        assert reader.read() == b"video"


def test_mp4_with_a_trailing_index_cannot_be_piped(tmp_path, make_pipe):
    path = encode_video(tmp_path / "a.mp4", make_numbered_frames(40, (128, 128)), qp="0", preset="ultrafast")
    with pytest.raises(InputError, match="not seekable.*faststart"):
        read_frames(make_pipe(path.read_bytes()))


def test_truncated_stream_is_an_error(tmp_path, make_pipe):
    data = encode_video(tmp_path / "a.mkv", make_numbered_frames(48), g="1").read_bytes()
    with pytest.raises(InputError, match="truncated"):
        read_frames(make_pipe(data[: len(data) // 2]))


def test_stalled_stream_times_out(make_pipe, monkeypatch):
    monkeypatch.setenv(streams.TIMEOUT_VARIABLE, "0.1")
    with pytest.raises(InputError, match="no frame arrived for 0.1 s"):
        read_frames(make_pipe(b"", stalls=True))


def test_stop_request_interrupts_a_stalled_stream(make_pipe):
    source = sources.open_source(str(make_pipe(b"", stalls=True)))
    source.stop_requested = threading.Event()
    source.stop_requested.set()
    with pytest.raises(KeyboardInterrupt):
        next(sources.read_ahead(source, 0))


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.m3u8", PLAYLIST.format("b.ts")), ("a.ffconcat", "ffconcat version 1.0\nfile b.ts\n")],
)
def test_local_playlist_needs_a_playlist_suffix(tmp_path, clip_path, name, text):
    (tmp_path / "b.ts").write_bytes(clip_path.read_bytes())
    (tmp_path / name).write_text(text)
    assert decode_numbers(read_frames(tmp_path / name)) == list(range(25))
    with pytest.raises(InputError, match="cannot read"):
        read_frames((tmp_path / name).rename(tmp_path / "a.mp4"))


def test_remote_playlist_can_open_its_segments_but_no_local_file(clip_path, server_url):
    clip_path.with_name("remote.m3u8").write_text(PLAYLIST.format(clip_path.name))
    clip_path.with_name("local.m3u8").write_text(PLAYLIST.format(clip_path.as_uri()))
    assert decode_numbers(read_frames(f"{server_url}/remote.m3u8")) == list(range(25))
    with pytest.raises(InputError, match="cannot read"):
        read_frames(f"{server_url}/local.m3u8")
