"""A tracker, a cue and a loss from outside the package, as docs/extending.md shows them."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import deeptrackjax
from deeptrackjax import InputError, Outline, Settings, setting
from deeptrackjax.tracking import registry
from tests.helpers import ROOT


@pytest.fixture(autouse=True)
def write_user_files(tmp_path, monkeypatch):
    """`mine.py` holds the page's code, and `own.py` is the example."""
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    Path("mine.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    shutil.copy(ROOT / "examples" / "own_tracker.py", "own.py")


def replace_text(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def test_documented_tracker_follows_bright_spot():
    frames = np.zeros((4, 60, 80), np.uint8)
    for t, frame in enumerate(frames):
        frame[20:30, 20 + 4 * t : 30 + 4 * t] = 255
    *_, last = deeptrackjax.track(frames, [20, 20, 10, 10], "mine.py:spot", preset="wide")
    np.testing.assert_allclose(last.box, [32, 20, 10, 10], atol=0.5)


@pytest.mark.parametrize(("name", "cue"), [("fast", "saturation"), ("deeptrack", "red_green")])
def test_documented_cues_and_loss_are_accepted(name, cue):
    tracker = deeptrackjax.make_tracker(name, "mine.py:soft_squared", cues=[f"mine.py:{cue}"])
    assert dict(tracker.binding)["cues"] == (f"mine.py:{cue}",)


def test_tracker_loads_from_module_in_working_directory(run_cli, dataset, scene):
    Path("own.py").rename("own_module.py")
    box = ",".join(map(str, scene[1][0]))
    status, rows, _ = run_cli("track", dataset / "Deer", f"--box={box}", "--tracker=own_module:tracker")
    assert status == 0 and len(rows.splitlines()) == 13


def test_evaluate_ties_run_to_user_tracker_code(run_cli, assert_cli_error, dataset):
    arguments = "evaluate", dataset, "--tracker=own.py:tracker", "--preset=rigid", "--side=24", "--out=runs"
    assert run_cli(*arguments)[0] == 0
    record = json.loads(Path("runs/template-rigid/settings.json").read_text())
    assert record["settings"] == {"side": 24, "rate": 0, "lost_below": 0.3}
    assert len(Path("runs/template-rigid/Deer.txt").read_text().splitlines()) == 12
    replace_text("own.py", "def main", "# A comment.\ndef main")
    assert run_cli(*arguments)[0] == 0
    replace_text("own.py", "1e-8", "1e-6")
    assert_cli_error("different tracker", *arguments)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tracker = ", "other = ", "own.py has no tracker 'tracker'"),
        ("def main", "tracker = build\ndef main", "must be a deeptrackjax.TrackerSpec, not a function"),
        ("Config(), build", "Config, build", "needs a name, an instance of Settings"),
        ("@dataclasses.dataclass(frozen=True)", "", "Config needs the decorator"),
        (
            "    rate: float",
            "    gain: int = 1\n    rate: float",
            "Config.gain must be declared with setting",
        ),
        ("setting(0.1", "setting(None", "a setting must be a bool, int, float or str"),
        ('("side",)', '("size",)', "Config has no setting 'size'"),
        ("lost_below", "seed", "the setting seed has the name of one of this command's flags"),
        ("Parts(algorithm)", "algorithm", "build must return Parts"),
        ("Parts(algorithm)", "1 / 0", "cannot build the tracker template: ZeroDivisionError"),
        ("scores.max()", "scores.top()", "template fails to advance: AttributeError"),
        ("scores.ravel()", "scores", "must be an Info, with a box for each score"),
        ("Estimate(box,", "Estimate(box[:2],", "must have a box of shape (4,)"),
        ("Model(box, template)", "Model(box, template[1:])", "from float32[32, 32] into float32[31, 32]"),
    ],
)
def test_invalid_tracker_gives_one_line_error(assert_cli_error, old, new, message):
    replace_text("own.py", old, new)
    assert_cli_error(message, "demo", "--tracker=own.py:tracker")


@pytest.mark.parametrize("flag", ["loss", "weights"])
def test_unused_loss_or_weights_is_rejected(assert_cli_error, flag):
    assert_cli_error(f"template takes no {flag}", "demo", "--tracker=own.py:tracker", f"--{flag}=plain")


@pytest.mark.parametrize(
    ("cue", "message"),
    [
        ("lambda patch: patch.grey", "fails on a config and a patch of .* cells: TypeError"),
        ("lambda config, patch: patch.grey[::4, ::4]", r"must return maps of shape \(channels, "),
        ("lambda config, patch: patch.colour[:, : config.cells, : config.cells]", r"of shape \(3, "),
        ("lambda config, patch: 1 / patch.grey[None, ::4, ::4]", "NaN or inf on a black region"),
        ("3", "must be a function"),
    ],
)
def test_invalid_dcf_cue_is_rejected(cue, message):
    Path("bad.py").write_text(f"cue = {cue}")
    with pytest.raises(InputError, match=message):
        deeptrackjax.make_tracker("fast", cues=["hog", "bad.py:cue"])


def test_built_in_spec_can_be_modified():
    sizes = []

    def loss(score, overlap):
        sizes.append(len(score))
        return (score - overlap) ** 2

    spec = dataclasses.replace(deeptrackjax.find_spec("dlt"), name="my-dlt", loss=loss)
    assert deeptrackjax.make_tracker(spec, batch_size=11).name == "my-dlt" and set(sizes) == {11}


@pytest.mark.parametrize("spec", registry.BUILT_IN_TRACKERS.values(), ids=registry.BUILT_IN_TRACKERS)
def test_each_preset_is_valid_and_differs_from_defaults(spec):
    assert all(spec.configured(preset) != spec.config for preset in spec.presets)


def test_settings_override_preset():
    config = deeptrackjax.find_spec("dlt").configured("paper", leap=2)
    assert (config.leap, config.motion_prior, config.particles) == (2, 0, 1000)


def test_help_lists_common_settings_and_helpfull_lists_all(run_cli, capsys):
    def get_help(*flags):
        with pytest.raises(SystemExit):
            run_cli("track", "--tracker=dlt", *flags)
        return " ".join(capsys.readouterr().out.split())

    short, full = get_help("--help"), get_help("--helpfull", "--preset=like-release")
    assert "--particles" in short and "--leap" not in short and "has paper" in short
    assert all(f"{name}: " in full for name in deeptrackjax.find_spec("dlt").config.as_dict())
    assert "settings (fine-tuning):" in full and "(default: '600')" in full


def test_outline_extends_base_outline():
    @dataclasses.dataclass(frozen=True)
    class Base(Settings):
        OUTLINE = Outline({"first": "a"}, ("b",))
        a: int = setting(1, "")
        b: int = setting(1, "")

    @dataclasses.dataclass(frozen=True)
    class Derived(Base):
        OUTLINE = Outline({"second": "c"}, ("c",))
        c: int = setting(1, "")

    assert Derived().by_part() == {"first": ["a", "b"], "second": ["c"]}
    assert set(Derived().common()) == {"b", "c"}
