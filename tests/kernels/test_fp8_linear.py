"""A linear module's products in fp8, against fp64: in plain PyTorch, and on a GPU."""

import pytest
import torch

from megatrain.kernels import fp8_linear
from megatrain.kernels.fp8_linear import Fp8Product, cast_rows, multiply
from tests.kernels.test_grouped import assert_near, random


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "no triton"))])
def device(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "no triton":
        monkeypatch.setattr(fp8_linear, "has_triton", lambda: False)
    return "cpu" if request.param == "cpu" else "cuda"


def widened(rows):
    return rows.values.double() * rows.exponents.double().exp2()


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("tokens", [1, 333])
def test_each_token_keeps_its_digits_however_large_the_others_are(device, backward, tokens):
    rows, weight = random(device, tokens, 208) * 10 ** (3 * random(device, tokens, 1)), random(device, 208, 336)
    rows[5:6] = 0
    found = multiply(cast_rows(rows), weight if backward else weight.T.contiguous(), backward)
    assert_near(found, rows.double() @ weight.double(), 6e-2)


@pytest.mark.parametrize("tokens", [1, 333, 16_401])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_gradient_is_added_without_rounding_its_operands_again(device, tokens, dtype):
    gradient, rows = (random(device, tokens, side) * 3 ** random(device, tokens, 1) for side in (208, 336))
    gradient[5:6] = 0
    gradient, rows = cast_rows(1e-6 * gradient), cast_rows(rows)
    expected = widened(gradient).T @ widened(rows)
    memory = torch.full((210, 336), expected.std().item(), dtype=dtype, device=device)
    before = memory.clone()
    Fp8Product.of(gradient, rows).add_to(memory[1:-1])
    assert_near(memory[1:-1], expected + before[1:-1], 1e-2)
    assert torch.equal(memory[[0, -1]], before[[0, -1]])


def test_one_huge_token_leaves_the_gradient_of_the_other_columns(device):
    """Trained models have such tokens, whose few huge activations are thousands of times the usual size."""
    gradient, rows = random(device, 333, 208), random(device, 333, 336)
    rows[0, 0] = 3e4
    total = torch.zeros((208, 336), device=device)
    Fp8Product.of(cast_rows(gradient), cast_rows(rows)).add_to(total)
    assert_near(total.T, rows.double().T @ gradient.double(), 6e-2)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_not_hidden(device, value):
    rows, weight, total = random(device, 3, 16), random(device, 16, 16), torch.zeros((16, 16), device=device)
    finite = cast_rows(rows)
    rows[1, 2] = value
    assert multiply(cast_rows(rows), weight, False).isfinite().all(dim=1).tolist() == [True, False, True]
    Fp8Product.of(cast_rows(rows), finite).add_to(total)
    assert not total.isfinite().all()
    weight[3, 4] = value
    assert not multiply(finite, weight, False).isfinite().all()
