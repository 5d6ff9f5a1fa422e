"""absl's logging and help flags, before and after the subcommand."""

import contextlib
import dataclasses
import logging
import re
import subprocess
import sys

import pytest
from absl import logging as absl_logging

from deeptrackjax import InputError, Settings, TrackerSpec, setting
from deeptrackjax.cli import main, process
from deeptrackjax.cli.flags import Parser
from deeptrackjax.tracking import registry
from tests.helpers import STUB_TRACKER


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def log_each_severity(arguments):
    Parser("").parse_arguments(arguments)
    logging.getLogger("deeptrackjax.test").debug("<D>")
    process.log_message("<I>")
    process.log_warning("<W>")
    raise InputError("<E>")


def list_severities(text):
    """Returns a letter for each record of `log_each_severity`, in lower case if it has no absl prefix."""
    matches = re.findall(r"^(.).*<(.)>$", text, re.MULTILINE)
    return "".join(severity if first.isupper() else severity.lower() for first, severity in matches)


@pytest.mark.parametrize(
    ("flags", "printed", "stored"),
    [
        ("", "iwe", None),
        ("-v 1", "diwe", None),
        ("--verbosity=11", "diwe", None),
        ("--verbosity=-1", "we", None),
        ("--verbosity=-3", "e", None),
        ("--stderrthreshold=fatal", "e", None),
        ("--alsologtostderr", "IWE", None),
        ("--logtostderr --log_dir=logs", "IWE", None),
        ("--log_dir=logs", "we", "IWE"),
        ("--log_dir=logs --alsologtostderr", "IWE", "IWE"),
        ("--log_dir=logs --stderrthreshold=info -v=1", "IWE", "DIWE"),
        ("--log_dir=logs --stderrthreshold=fatal", "e", "IWE"),
    ],
)
def test_flags_route_records(flags, printed, stored, tmp_path, capsys):
    assert process.run_and_get_status(log_each_severity, flags.split()) == 1
    assert list_severities(capsys.readouterr().err) == printed
    process.run_and_get_status(log_each_severity, [])  # The flags do not outlast their command.
    assert list_severities(capsys.readouterr().err) == "iwe"
    logs = [list_severities(path.read_text()) for path in tmp_path.glob("logs/*.log.*")]
    assert logs == ([stored] if stored else [])


def test_log_file_has_user_records_and_traceback(tmp_path):
    def raise_error(arguments):
        Parser("").parse_arguments(arguments)
        absl_logging.info("from a user's loss")
        raise KeyError("defect")

    with pytest.raises(KeyError):
        process.run_and_get_status(raise_error, ["--log_dir=a/b"])
    text = (tmp_path / "a/b/deeptrackjax.INFO").read_text()
    assert "from a user's loss" in text and "KeyError: 'defect'" in text


def test_debug_records_describe_the_run(run_cli, tmp_path):
    (tmp_path / "flags").write_text(f"--tracker={STUB_TRACKER}\n--frames=3\n--log_dir=logs\n")
    status, _, errors = run_cli("-v", "1", "--flagfile", "flags", "demo", "--render=a.gif")
    assert (status, errors) == (0, "")
    text = (tmp_path / "logs/deeptrackjax.INFO").read_text()
    assert all(part in text for part in ("Config(", "tracking with", "tracking took", " ran on "))


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("--verbosity=high", ["demo", "--verbosity=high"]),
        ("--stderrthreshold must be one of", ["demo", "--stderrthreshold=loud"]),
        ("--log_dir must be a writable directory", ["demo", f"--log_dir={__file__}"]),
        ("unknown subcommand 'trak'", ["--log_dir", "track", "trak"]),
        ("no subcommand after -v", ["-v"]),
    ],
)
def test_invalid_value_is_reported_on_one_line(message, arguments, assert_cli_error):
    assert_cli_error(message, *arguments)


@pytest.mark.parametrize("subcommand", [[], *([name] for name in main.SUBCOMMANDS)], ids=str)
def test_help_flags_print_usage_and_write_no_log(subcommand, capsys, tmp_path):
    def get_help(flag):
        with contextlib.suppress(SystemExit):
            main.main([flag, "--log_dir=logs", *subcommand])
        return capsys.readouterr().out

    assert get_help("--helpshort") == get_help("--help")
    assert get_help("--help").startswith("usage: deeptrackjax") and "--log_dir" in get_help("--helpfull")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "default", "suffix", "expected"),
    [
        ("verbosity", "low", "=high", "high"),
        ("v", 0.5, "=2.5", 2.5),
        ("log_dir", "a", "=b", "b"),
        ("helpshort", False, "", True),
        ("optimizer", "sgd", "=adam", "adam"),
        ("likelihood", False, "", True),
    ],
)
def test_user_setting_keeps_the_name_of_a_flag(name, default, suffix, expected, monkeypatch, tmp_path):
    fields = [(name, type(default), setting(default, "A setting."))]
    config = dataclasses.make_dataclass("Config", fields, bases=(Settings,), frozen=True)()
    monkeypatch.setitem(registry.BUILT_IN_TRACKERS, "mine", TrackerSpec("mine", config, print))
    _, spec = Parser("").parse_with_tracker([f"--{name}{suffix}", "--tracker=mine"])
    assert getattr(spec.config, name) == expected and not list(tmp_path.iterdir())


def test_package_defines_no_global_flag():
    script = (
        "from absl import app, flags; names = set(flags.FLAGS); from deeptrackjax import *;"
        "import deeptrackjax.cli.track; print(set(flags.FLAGS) - names)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
