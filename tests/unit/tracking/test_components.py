"""`optimizer=` and `likelihood=`. tests/integration/test_components.py tracks with them."""

import dataclasses
import functools
import pickle

import jax.numpy as jnp
import optax
import pytest

import deeptrackjax
from deeptrackjax.core import hashing
from deeptrackjax.tracking import registry

make_dlt = functools.partial(deeptrackjax.make_tracker, "dlt", pretrained=False, particles=20)
GROWING_STATE = optax.GradientTransformation(
    lambda _: jnp.zeros(1), lambda g, state, _: (g, jnp.tile(state, 2))
)


def scale_scores(scores, sharpness=2.0):
    return sharpness * scores


@pytest.mark.parametrize(
    ("name", "components", "message"),
    [
        (
            "fast",
            {"optimizer": optax.sgd(1)},
            "fast takes no optimizer; the trackers that take one are dlt, ",
        ),
        ("deeptrack", {"likelihood": scale_scores}, "deeptrack takes no likelihood"),
        ("deeptrack", {"optimizer": "adam"}, "unknown optimizer 'adam'; give one like optax:adam"),
        ("deeptrack", {"optimizer": "optax:adam"}, "cannot make the optimizer adam: .*'learning_rate'"),
        ("deeptrack", {"optimizer": "optax:adam(rate=1)"}, "has no rate to set; it has learning_rate, b1"),
        ("deeptrack", {"optimizer": 0.1}, "expected one like optax.adam.*, not a float"),
        ("deeptrack", {"optimizer": GROWING_STATE}, "fails in update: it changes .* its state"),
        ("deeptrack", {"optimizer": optax.lbfgs()}, "fails in update: .*value_fn"),
        ("dlt", {"likelihood": jnp.sum}, r"one value per score, shape \(1000,\), not \(\)"),
        ("dlt", {"likelihood": jnp.log}, "returns NaN or inf at score -1.1"),
        ("dlt", {"likelihood": lambda scores, boxes: scores}, r"fails as likelihood\(scores\) .*'boxes'"),
    ],
)
def test_invalid_component_is_rejected_in_one_line(name, components, message):
    with pytest.raises(deeptrackjax.InputError, match=message) as error:
        deeptrackjax.make_tracker(name, **components)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        (
            "optimizer",
            [f"optax:{name}(learning_rate={rate})" for name, rate in [("sgd", 1), ("sgd", 2), ("lion", 1)]],
        ),
        ("likelihood", [scale_scores, functools.partial(scale_scores, sharpness=3), jnp.tanh]),
    ],
)
def test_arguments_change_the_identity_but_only_code_changes_the_program(name, values):
    first, other_argument, other_code, repeated = (
        make_dlt(**{name: value}) for value in [*values, values[0]]
    )
    assert first.program_key == other_argument.program_key != other_code.program_key
    assert hashing.find_mismatch(first.get_identity(), repeated.get_identity()) is None
    for other in other_argument, other_code, make_dlt():
        assert name in hashing.find_mismatch(first.get_identity(), other.get_identity())
        assert first.get_identity()[f"{name}_sha256"] != other.get_identity()[f"{name}_sha256"]


def test_replaced_setting_is_reported(caplog):
    make_dlt(likelihood=scale_scores, temperature=0.5)
    assert "replaces the settings temperature" in caplog.text


def test_setting_named_optimizer_stays_a_setting():
    @dataclasses.dataclass(frozen=True)
    class Config(deeptrackjax.Settings):
        optimizer: str = deeptrackjax.setting("sgd", "The optimizer's name.")

    spec = registry.resolve_spec(deeptrackjax.TrackerSpec("mine", Config(), print), optimizer="adam")
    assert spec.config.optimizer == "adam" and not spec.components


def test_built_in_spec_still_takes_components_in_a_worker():
    spec = pickle.loads(pickle.dumps(registry.find_spec("dlt")))
    assert registry.resolve_spec(spec, likelihood=scale_scores).components["likelihood"] is scale_scores


def test_preset_selects_a_loss_unless_one_is_given():
    spec = dataclasses.replace(
        registry.find_spec("deeptrack"), presets={"mine": {"loss": "focal", "rate": 1}}
    )
    assert registry.resolve_spec(spec, None, None, "mine").loss == "focal"
    assert registry.resolve_spec(spec, "plain", None, "mine").loss == "plain"
