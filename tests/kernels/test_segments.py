"""Attention within segments, against a mask."""

import pytest
import torch

from megatrain.kernels.attention.segments import segment_attention

LENGTHS = [70, 4, 200, 70, 1, 33]


def assert_like_a_mask(attend, device, dtype, tolerance):
    torch.manual_seed(0)
    *parts, gradient = torch.randn(4, sum(LENGTHS), 2, 72, device=device, dtype=dtype)
    lengths = torch.tensor(LENGTHS, device=device)
    segments = torch.arange(len(LENGTHS), device=device).repeat_interleave(lengths)
    bounds = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()

    exact = [part.double().requires_grad_() for part in parts]
    scores = 0.2 * torch.einsum("qhd,khd->hqk", *exact[:2]).masked_fill(segments[:, None] != segments, -torch.inf)
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), exact[2])
    parts = [part.clone().requires_grad_() for part in parts]
    found = attend(*parts, bounds, max(LENGTHS), 0.2, 0.0)
    ours = [found, *torch.autograd.grad(found, parts, gradient)]
    for each, wanted in zip(ours, [expected, *torch.autograd.grad(expected, exact, gradient.double())], strict=True):
        assert (each - wanted).norm() < tolerance * wanted.norm()


def test_segments_see_only_themselves():
    assert_like_a_mask(segment_attention, "cpu", torch.float32, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_the_flash_kernel_does_the_same_within_one_graph(compiled):
    attend = torch.compile(segment_attention, fullgraph=True, dynamic=False) if compiled else segment_attention
    assert_like_a_mask(attend, "cuda", torch.bfloat16, 1e-2)
