"""Repeated flags, and overriding a --flagfile."""

import dataclasses
import os
from pathlib import Path

import pytest

from deeptrackjax import InputError, Settings, setting
from deeptrackjax.cli.flags import Parser


@dataclasses.dataclass(frozen=True)
class Config(Settings):
    enabled: tuple[bool, ...] = setting((True,), "A list of booleans.")


@pytest.fixture
def parse_flags(tmp_path, monkeypatch):
    """Returns a function that parses twice, as commands do, and returns the values of the present flags."""
    monkeypatch.chdir(tmp_path)
    Path("base").write_text("# --out=comment\n--out=base\n--ids=1\n")
    Path("nested").write_text("--flagfile=base\n--out=nested\n")
    Path("repeated").write_text("--ids=1\n--ids=2\n")
    Path("includes_repeated").write_text("--flagfile=repeated\n")
    Path("circular").write_text("--out=circular\n--flagfile=circular\n")

    def parse_arguments(*arguments):
        parser = Parser("", "[INPUT...]")
        for kind, name in {"string": "out", "list": "ids", "integer": "seed", "multi_string": "box"}.items():
            parser.add_flag(kind, name, None, "A flag.")
        parser.forbid_repeats("out", "give one")
        parser.parse_known_flags(list(arguments))
        parser.add_setting_flags(Config())
        parser.parse_arguments(list(arguments))
        values = parser.values
        return {
            name: values[name].value for name in values if values[name].present
        } | parser.get_setting_overrides()

    return parse_arguments


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out=a", "input", "-out", "b"], "--out is given both 'a' and 'b': give one"),
        (["--out=a", "--flagfile=base", "--out=b"], "both 'a' and 'b'"),
        (["--enabled=maybe"], "a list of booleans"),
        (["--nohelp=1"], "does not take an argument"),
    ],
)
def test_ambiguous_or_invalid_flag_is_rejected(parse_flags, arguments, message):
    with pytest.raises(InputError, match=message):
        parse_flags(*arguments)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--out=a", "--out", "a", "out", "--", "--out=b"], {"out": "a"}),
        (["--seed=1", "--seed=2", "--box=a", "--box=b"], {"seed": 2, "box": ["a", "b"]}),
        (["--flagfile=base", "--out=a", "--ids=2,3"], {"out": "a", "ids": ["2", "3"]}),
        (["--out=a", "--flagfile=nested"], {"out": "nested", "ids": ["1"]}),
        (["--flagfile=circular"], {"out": "circular"}),
        (["--ids=0,1", "--ids", "2", "--ids=2"], {"ids": ["0", "1", "2"]}),
        (["--ids=0", "--flagfile", "includes_repeated"], {"ids": ["1", "2"]}),
        (["--enabled=true", "--enabled=false,true"], {"enabled": (False, True)}),
    ],
)
def test_unambiguous_flags_are_parsed(parse_flags, arguments, expected):
    assert parse_flags(*arguments) == expected


@pytest.mark.skipif(os.name != "posix", reason="needs /dev/fd")
def test_flagfile_may_be_a_pipe(parse_flags):
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor):
        with open(write_descriptor, "w") as pipe:
            pipe.write("--out=a\n")
        assert parse_flags(f"--flagfile=/dev/fd/{read_descriptor}") == {"out": "a"}
