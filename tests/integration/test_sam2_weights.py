"""`precise` holds SAM's weights once, however many targets and programs use them."""

import jax
import pytest
import safetensors.numpy


@pytest.mark.xdist_group("precise")
def test_weights_are_in_neither_state_nor_program(make_small_tracker, sam_directory, scene):
    tracker, (frames, ground_truth) = make_small_tracker("precise"), scene
    state = jax.eval_shape(tracker.init, jax.random.key(0), frames[0], ground_truth[0])
    tensors = safetensors.numpy.load_file(sam_directory / "model.safetensors")
    kernel_size = tensors["memory_encoder.mask_downsampler.layers.3.conv.weight"].size
    assert kernel_size not in [leaf.size for leaf in jax.tree.leaves(state)]
    # What the outer trace captures is an argument of the compiled step, not one of its constants.
    step_equation = jax.make_jaxpr(tracker.step)(state, frames[1]).eqns[-1]
    assert kernel_size in [argument.aval.size for argument in step_equation.invars]
