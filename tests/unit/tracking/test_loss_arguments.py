"""A loss's optional arguments: literals from its name, and keywords from the tracker."""

import functools
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import deeptrackjax
from deeptrackjax.core import candidates, components, losses, plugins
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("text", "name", "arguments"),
    [
        ("focal", "focal", {}),
        ("focal()", "focal", {}),
        (" focal (gamma = -2, alpha=1e-1,) ", "focal", {"gamma": -2, "alpha": 0.1}),
        ("my.losses:f(a='x:y', b=(1, None))", "my.losses:f", {"a": "x:y", "b": (1, None)}),
        ("copy(1)/mine.py:f(a=1)", "copy(1)/mine.py:f", {"a": 1}),
        (r"C:\copy (1)\mine.py:f", r"C:\copy (1)\mine.py:f", {}),
    ],
)
def test_parse_call_splits_name_and_arguments(text, name, arguments):
    assert plugins.parse_call(text) == (name, arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("focal(2)", "by name"),
        ("focal(gamma=1, gamma=2)", "once"),
        ("focal(gamma=0,5)", "cannot read the arguments"),
        ("focal(gamma=2", "cannot read the arguments"),
        ("focal(gamma=print(1))", "must be literals"),
        ("focal(gama=2)", "no gama to set; it has gamma, alpha, threshold"),
        ("focal(gamma='two')", "the loss focal fails"),
        ("fokal(gamma=2)", "unknown loss 'fokal'"),
    ],
)
def test_invalid_loss_arguments_are_rejected(text, message):
    with pytest.raises(deeptrackjax.InputError, match=message):
        deeptrackjax.make_tracker("deeptrack", text)


def test_arguments_are_bound_to_loss():
    score, overlap = jnp.array([1.0, -2]), jnp.array([0.0, 1])
    np.testing.assert_array_equal(
        components.resolve_function("loss", "focal(gamma=0.5)")(score, overlap),
        losses.focal(score, overlap, gamma=0.5),
    )


def test_identity_depends_on_loss_arguments(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "def f(score, overlap, *, boxes, age, column=0, decay=0.9):\n"
        "    return decay**age * (score - boxes[:, column]) ** 2"
    )
    names = [f"{file}:f{arguments}" for arguments in ("", "(decay=0.9)", "(decay=0.8)", "(column=1)")]
    hashes = [deeptrackjax.make_tracker("deeptrack", name).get_identity()["loss_sha256"] for name in names]
    assert hashes[0] == hashes[1] and len(set(hashes)) == 3


def test_losses_page_matches_code(tmp_path):
    page = (ROOT / "docs" / "losses.md").read_text(encoding="utf-8")
    (tmp_path / "mine.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    for name in "soft_cross_entropy(boost=1)", "centred_and_recent":
        deeptrackjax.make_tracker("dlt", f"{tmp_path}/mine.py:{name}", pretrained=False)
    documented = dict(map(plugins.parse_call, re.findall(r"^\| `(\w+\(.*?\))` \|", page, re.MULTILINE)))
    assert documented == {name: loss.__kwdefaults__ for name, loss in losses.BUILT_IN_LOSSES.items()}


def test_loss_receives_only_declared_kwargs():
    def age_loss(score, overlap, age=None):
        return age

    assert candidates.get_loss_kwargs(age_loss) == candidates.get_loss_kwargs(jax.jit(age_loss)) == ["age"]
    assert candidates.get_loss_kwargs(functools.partial(age_loss, age=3)) == []
    assert candidates.get_loss_kwargs(lambda score, overlap, **others: score) == []


def test_loading_keeps_the_order_of_the_import_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    expected = list(sys.path)
    plugins.load_function("math:sqrt")
    assert sys.path == expected
