"""The grouped products against a dense product in fp64: in plain PyTorch, and on a GPU with each tiling."""

import pytest
import torch

from megatrain.kernels import grouped, plain
from megatrain.kernels.casts import keeping_casts
from megatrain.kernels.grouped import GroupedProduct

SIZES = {"uneven": [0, 1, 300, 0, 0, 128, 1400, 77, 0], "one group": [0, 0, 129], "no rows": [0, 0]}
SIDES = [(208, 336), (50, 27)]  # neither is a multiple of a tile, and the second is not aligned for the TMA


@pytest.fixture(
    params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "portable", "no triton"))]
)
def device(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "portable":
        from megatrain.kernels import grouped_gpu

        monkeypatch.setattr(grouped_gpu, "HOPPER", grouped_gpu.PORTABLE)
    if request.param == "no triton":
        monkeypatch.setattr(grouped, "has_triton", lambda: False)
    return "cpu" if request.param == "cpu" else "cuda"


def random(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def groups_of(sizes, device):
    """The ends, and a matrix that has a 1 for each row's group."""
    sizes = torch.tensor(sizes, device=device)
    return sizes.cumsum(0).int(), torch.eye(len(sizes), device=device).double().repeat_interleave(sizes, dim=0)


def assert_near(found, expected, tolerance):
    """Row by row, so that one wrong row cannot hide among many."""
    assert found.shape == expected.shape
    assert ((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("sides", SIDES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("multiply", "tolerance"), [(grouped.multiply, 4e-3), (grouped.multiply_in_fp8, 8e-2)])
def test_each_row_is_multiplied_by_the_matrix_of_its_group(device, sizes, sides, transposed, multiply, tolerance):
    ends, members = groups_of(SIZES[sizes], device)
    rows = random(device, len(members), sides[0]) * 10 ** (3 * random(device, len(members), 1))
    rows[5:6] = 0
    weights = random(device, len(ends), *sides)
    weights = weights.mT.contiguous().mT if transposed else weights
    expected = torch.einsum("mg,gmn->mn", members, rows.double() @ weights.double())
    assert_near(multiply(rows, weights, ends), expected, tolerance)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("sides", SIDES)
def test_a_weight_gradient_is_added_in_fp32_or_written_over_what_was_there(device, sizes, sides):
    ends, members = groups_of(SIZES[sizes], device)
    product = GroupedProduct(*(random(device, len(members), side) for side in sides), ends)
    expected = (members.T[:, None] * product.left.T) @ product.right.double()
    total = torch.ones_like(expected, dtype=torch.float32, memory_format=torch.contiguous_format)
    product.add_to(total)
    assert_near(total, expected + 1, 1e-5)
    buffer = torch.full((len(ends) + 2, *sides), torch.nan, dtype=torch.bfloat16, device=device)
    product.write_to(buffer[1:-1])
    assert_near(buffer[1:-1], expected, 4e-3)
    assert buffer[[0, -1]].isnan().all()
    with pytest.raises(ValueError, match="contiguous destination"):
        product.add_to(total.mT.contiguous().mT)


def test_values_that_are_not_finite_stay_in_their_group(device):
    ends, members = groups_of([70, 3, 200], device)
    rows, weights = random(device, len(members), 64), random(device, 3, 64, 64)
    rows[70:73] = torch.nan
    for multiply in (grouped.multiply, grouped.multiply_in_fp8):
        assert torch.equal(multiply(rows, weights, ends).isnan(), rows.isnan())
    GroupedProduct(rows, rows, ends).write_to(weights)
    assert weights.isnan().flatten(1).any(dim=1).tolist() == [False, True, False]


@pytest.mark.parametrize("width", [27, 2880])
def test_rows_are_spread_collected_and_summed(device, width):
    ends, members = groups_of([0, 1, 300, 0, 32], device)
    tokens, rows = random(device, 111, width), random(device, 333, width)
    places = torch.randperm(333, device=device).view(111, 3)
    assert torch.equal(grouped.spread(tokens, places)[places], tokens[:, None].expand(-1, 3, -1))
    assert_near(grouped.collect(rows, places), rows.double()[places].sum(dim=1), 4e-3)
    assert_near(grouped.sum_groups(rows, ends), members.T @ rows.double(), 4e-3)


def test_weights_are_cast_once_for_each_direction_while_casts_are_kept(monkeypatch):
    casts, cast = [], plain.cast_columns
    monkeypatch.setattr(plain, "cast_columns", lambda weights: casts.append(weights) or cast(weights))
    ends, rows, weights = groups_of([2, 3], "cpu")[0], random("cpu", 5, 16), random("cpu", 2, 16, 16)
    with keeping_casts({}, with_values=True):
        found = [grouped.multiply_in_fp8(rows, each, ends) for each in (weights, weights.mT, weights, weights.mT)]
    assert len(casts) == 2
    assert torch.equal(grouped.multiply_in_fp8(rows, weights.mul_(2), ends), 2 * found[2])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "portable"], indirect=True)
def test_offsets_beyond_32_bits(device):
    if torch.cuda.mem_get_info()[0] < 22e9:
        pytest.skip("needs 22 GB on the GPU")
    side, count = 4096, 2**19 + 256
    ends = torch.tensor([*[count - 128] * 128, count], dtype=torch.int32, device=device)
    rows, weights = (
        torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in ((count, side), (129, side, side))
    )
    last = rows[-128:].double()
    assert_near(grouped.multiply(rows, weights, ends)[-128:], last @ weights[-1].double(), 4e-3)
    assert_near(grouped.multiply_in_fp8(rows, weights, ends)[-128:], last @ weights[-1].double(), 8e-2)
    assert_near(grouped.sum_groups(rows, ends)[-1], last.sum(dim=0), 4e-3)
    places = torch.arange(count, device=device).flip(0)[:, None]
    assert torch.equal(grouped.collect(grouped.spread(rows, places), places), rows)
    GroupedProduct(rows, rows, ends).write_to(weights)
    assert_near(weights[-1], last.T @ last, 4e-3)
