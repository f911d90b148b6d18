"""AdamW with moments in 8 bits, beside the exact kernel."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain.kernels.optimizers import int8
from megatrain.kernels.optimizers.arguments import Step
from megatrain.model.seeds import seed_at
from megatrain.optim.adamw import AdamW
from megatrain.state.unit_state import UnitState
from tests.kernels.optimizers.test_adamw import layout

SIZE = 64 * int8.GROUP


def exact_and_int8(gradients, lr=1e-3):
    """The states after these gradients, starting from weights of zero."""
    states = [
        UnitState.allocate(SIZE, layout(torch.float32, moments=moments), torch.device("cpu"), resident=False)
        for moments in ("fp32", "int8")
    ]
    for number, gradient in enumerate(gradients, 1):
        for state in states:
            state.gradient.copy_(gradient)
            AdamW().update(state, 0, SIZE, Step(number, lr, 0, 1, seed_at(0, number)))
    return states


def variances(state):
    codes, bases = state.arrays["variance_code"].int(), state.arrays["variance_base"].int()
    return ((codes + bases.repeat_interleave(int8.GROUP)) << int8.SHIFT).view(torch.float32) * (codes > 0)


def noise(steps, scales=1.0, seed=0):
    random = torch.Generator().manual_seed(seed)
    return [(torch.randn(SIZE, generator=random) + 0.3) * scales for _ in range(steps)]


def test_int8_moments_take_8_bytes_a_parameter_and_a_little():
    assert sum(array.bytes_per_parameter for array in layout(torch.bfloat16, moments="int8").arrays) == 8 + 1 / 16


@given(st.floats(-6, 3), st.floats(0, 2), st.integers(0, 9))
@pytest.mark.slow
def test_weights_move_as_with_exact_moments_whatever_the_gradients_size(power, spread, seed):
    exact, narrow = exact_and_int8(noise(40, 10 ** (power + spread * torch.linspace(0, 64, SIZE).frac()), seed))
    assert (narrow.master() - exact.master()).norm() < 0.06 * exact.master().norm()


def test_a_decay_far_below_one_level_survives():
    exact, narrow = exact_and_int8(noise(20) + [torch.zeros(SIZE)] * 1000)
    assert (variances(narrow) / exact.arrays["variance"]).mean() == pytest.approx(1, abs=0.03)


def test_a_rare_row_takes_a_step_of_the_right_size_after_a_long_silence():
    gradients = [*noise(1), *[torch.zeros(SIZE)] * 500, *noise(1, seed=1), *[torch.zeros(SIZE)] * 30]
    exact, narrow = exact_and_int8(gradients)
    assert (narrow.master() - exact.master()).norm() < 0.15 * exact.master().norm()


def test_a_huge_neighbour_never_makes_a_step_larger_than_adams_own_bound():
    scales = torch.where(torch.arange(SIZE) % int8.GROUP == 0, 1e4, 1e-6)
    exact, narrow = exact_and_int8(noise(50, scales))
    assert narrow.master()[scales < 1].abs().max() <= exact.master()[scales < 1].abs().max()


def test_weights_without_a_gradient_stay_as_they_are():
    _, narrow = exact_and_int8(noise(20, torch.arange(SIZE) % 2))
    assert not narrow.master()[::2].any()
    assert narrow.master()[1::2].all()
