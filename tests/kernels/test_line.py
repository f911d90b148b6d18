"""The line kernel, and the reach that describes rows and trees to it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from megatrain.kernels.attention import line, packed, tree
from megatrain.programs.prefixes import Tree
from tests.model.test_attention import assert_equals_plain
from tests.programs.test_prefixes import random_tree


@pytest.fixture
def without_other_kernels(monkeypatch):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the line kernel is for Hopper")
    for module in (packed, tree):
        monkeypatch.delattr(module, "attend")
        monkeypatch.delattr(module, "attend_backward")


def line_and_mask(seed, rows, width):
    """The mask says which tokens share a row with a token, and come no later in it."""
    (found,) = Tree.of(random_tree(seed, rows, width)).lines(10**6)
    mask = np.zeros((len(found.input_ids),) * 2, dtype=bool)
    for places in found.places:
        mask[places[:, None], places] |= np.tri(len(places), dtype=bool)
    return found, torch.from_numpy(mask)


@given(st.integers(0, 10**6), st.integers(1, 20))
def test_a_token_is_seen_from_itself_up_to_its_reach(seed, rows):
    found, mask = line_and_mask(seed, rows, 14)
    reach = tree.describe_tree(found.places, found.added, torch.device("cpu"))[0]
    assert torch.equal((torch.arange(len(mask))[:, None] < reach).tril(), mask)


def test_a_packed_token_reaches_to_the_end_of_its_row():
    assert line.reach_of_rows(torch.tensor([0, 2, 3, 6]), 6).tolist() == [2, 2, 3, 6, 6, 6]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "window", "with_sinks", "size"),
    [([3, 700, 1, 130, 256], 0, False, 128), ([1], 0, False, 128), ([512, 5000], 0, True, 64), ([60, 7], 60, True, 64)],
)
def test_packed_rows_equal_plain_attention(without_other_kernels, lengths, window, with_sinks, size):
    assert_equals_plain(lengths, window, 0.0, with_sinks, 2e-2, size, device="cuda", dtype=torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(6, 14), (40, 200), (12, 1500)])
def test_trees_equal_attention_under_their_mask_and_do_not_vary(without_other_kernels, rows, width):
    for seed in range(3):
        found, mask = line_and_mask(seed, rows, width)
        described = tree.describe_tree(found.places, found.added, torch.device("cuda"))
        *inputs, gradient = (torch.randn(len(mask), heads, 128, device="cuda").bfloat16() for heads in (4, 2, 2, 4))
        ours, theirs = (
            [part.to(dtype, copy=True).requires_grad_() for part in inputs] for dtype in (None, torch.float64)
        )
        outputs = [tree.tree_attention(*ours, None, described, 0.1, 0, 0.0)[0] for _ in range(2)]
        first, again = ([output, *torch.autograd.grad(output, ours, gradient)] for output in outputs)
        by_head = (part.transpose(0, 1) for part in theirs)
        expected = scaled_dot_product_attention(*by_head, mask.cuda(), scale=0.1, enable_gqa=True).transpose(0, 1)
        for one, other in zip(
            first, [expected, *torch.autograd.grad(expected, theirs, gradient.double())], strict=True
        ):
            assert (one - other).norm() <= 1e-2 * other.norm()
        assert all(map(torch.equal, first, again))
