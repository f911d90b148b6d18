"""Attention over pages, against each row by itself in fp64. On a GPU that is the Triton kernel."""

import pytest
import torch

from megatrain.kernels.attention import paged
from megatrain.kernels.sampling import draw

ROWS = [(1, 1), (64, 1), (70, 3), (70, 130), (0, 1), (200, 64)]  # the prompt's tokens, and the reply's
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CASES = [(28, 4, 128, 0, 0.0, False), (8, 1, 64, 66, 0.0, True), (3, 3, 24, 5, 2.0, False), (4, 2, 256, 0, 0.0, True)]


def check_attention(device, dtype, tolerance, heads, key_heads, size, window, cap, has_sinks, page=64):
    torch.manual_seed(0)
    keys, values = (torch.randn(24, key_heads, page, size).to(device, dtype) for _ in range(2))
    query, key, value = (torch.randn(len(ROWS), n, size).to(device, dtype) for n in (heads, key_heads, key_heads))
    sinks = torch.randn(heads).to(device, dtype) if has_sinks else None
    free, table, places = torch.randperm(24).tolist(), torch.zeros(len(ROWS), 5, dtype=torch.long), []
    for row, (prompt, reply) in enumerate(ROWS):
        first = -(-prompt // page)
        for column in range(first - (-reply // page)):
            table[row, column] = free.pop()
        index = torch.cat([torch.arange(prompt), first * page + torch.arange(reply)])
        places.append(torch.stack([table[row, index // page], index % page]).to(device))
    lengths = torch.tensor([[prompt, prompt + reply] for prompt, reply in ROWS], device=device).T
    layout = (torch.stack([each[:, -1] for each in places], dim=1), table.to(device), lengths)
    found = paged.paged_attention(query, key, value, sinks, keys, values, *layout, size**-0.5, window, cap)
    for row, (pages, offsets) in enumerate(places):
        assert torch.equal(keys[pages[-1], :, offsets[-1]], key[row])
        assert torch.equal(values[pages[-1], :, offsets[-1]], value[row])
        own_keys, own_values = (
            each[pages, :, offsets][-window:].double().repeat_interleave(heads // key_heads, dim=1)
            for each in (keys, values)
        )
        scores = torch.einsum("hs,ths->ht", query[row].double(), own_keys) * size**-0.5
        weights = ((scores / cap).tanh() * cap if cap else scores).exp()
        weights /= weights.sum(dim=1, keepdim=True) + (sinks.double().exp()[:, None] if has_sinks else 0)
        expected = torch.einsum("ht,ths->hs", weights, own_values)
        assert ((found[row] - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_a_row_attends_to_its_prompt_and_its_own_reply(device, case):
    check_attention(device, *((torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 1e-2)), *case)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("top_p", [1.0, 0.7])
def test_an_even_grid_of_numbers_gives_each_token_its_share(device, top_p):
    """The vocabulary ends inside its third block."""
    shares = torch.zeros(300, device=device)
    shares[[0, 127, 128, 299]] = torch.tensor([0.1, 0.4, 0.15, 0.35], device=device)
    grid = torch.cartesian_prod(*[torch.arange(100, device=device).double() / 100] * 2).T
    tokens, log_probabilities = draw(0.5 * shares.log().expand(grid.shape[1], -1), grid, 0.5, top_p)
    torch.testing.assert_close(log_probabilities.exp(), shares[tokens])
    kept = shares if top_p == 1 else shares * (shares > 0.2) / 0.75
    assert kept[tokens].all()
    torch.testing.assert_close(tokens.bincount(minlength=300) / len(tokens), kept, atol=0.015, rtol=0)
