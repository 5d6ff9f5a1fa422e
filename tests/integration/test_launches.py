"""Counting kernel launches in HLO, and checking them against the budgets."""

import pytest

from deeptrackjax import InputError
from experiments.benchmarks import launches
from experiments.benchmarks.launches import KernelCounts

HLO = """
%sum (a: f32[], b: f32[]) -> f32[] {
  ROOT %r = f32[] add(%a, %b)
}
%body (p: (f32[4])) -> (f32[4]) {
  %p = (f32[4]{0}) parameter(0)
  %f = f32[4]{0} fusion(%p), kind=kLoop, calls=%sum
  ROOT %t = (f32[4]{0}) tuple(%f)
}
ENTRY %main (x: f32[4]) -> f32[4] {
  %c = f32[4]{0} copy(%x)
  %w = (f32[4]{0}) while(%c), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %v = (f32[4]{0}) while(%w), body=%body, metadata={op_name="jit(step)/training/while"}
  %u = f32[4]{0} scatter(%c, %c, %c), unique_indices=true, to_apply=%sum
  ROOT %s = f32[4]{0} scatter(%c, %c, %c), to_apply=%sum
}
"""


def test_kernel_counts_cover_loops_training_and_scatters():
    assert launches.count_kernels(HLO) == KernelCounts(launches=6, training_launches=1, float_scatters=1)


def test_check_rejects_exceeded_budget_and_float_scatter():
    budget = launches.LAUNCH_BUDGETS["dlt step"]
    launches.check_counts({"dlt step": KernelCounts(budget, 999, 0)})
    with pytest.raises(InputError, match=f"exceeds its budget of {budget}; dlt step has a float scatter-add"):
        launches.check_counts({"dlt step": KernelCounts(budget + 1, 0, 1)})
