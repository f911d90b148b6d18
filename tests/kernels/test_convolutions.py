import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import profile

from megatrain.kernels.convolutions import FusibleConvolutions, causal_convolution, convolve_apart


@given(
    taps=st.integers(1, 10),
    padding=st.integers(0, 4) | st.just("valid"),
    groups=st.sampled_from([6, 6, 3, 1]),
    stride=st.sampled_from([1, 1, 2]),
    dilation=st.sampled_from([1, 1, 2]),
    bias=st.booleans(),
)
def test_any_convolution_keeps_its_output_and_its_gradients(taps, **options):
    torch.manual_seed(0)
    module, rows = torch.nn.Conv1d(6, 6, taps, **options), torch.randn(2, 6, 24, requires_grad=True)

    def results():
        output = module(rows)
        return output, *torch.autograd.grad(output.sin().sum(), [rows, *module.parameters()])

    expected = results()
    with FusibleConvolutions():
        torch.testing.assert_close(results(), expected)


def test_a_short_convolution_for_each_channel_calls_no_convolution_kernel():
    with FusibleConvolutions(), profile() as calls:
        torch.nn.Conv1d(6, 6, 4, padding=3, groups=6)(torch.ones(2, 6, 24))
    names = {event.key for event in calls.key_averages()}
    assert "aten::mul" in names and "aten::convolution" not in names


@given(lengths=st.lists(st.integers(1, 6), min_size=1, max_size=4), taps=st.integers(1, 5), bias=st.booleans())
def test_packed_rows_are_convolved_as_if_each_were_alone(lengths, taps, bias):
    torch.manual_seed(0)
    module = torch.nn.Conv1d(3, 3, taps, padding=taps - 1, groups=3, bias=bias)
    line, numbers = torch.randn(1, 3, sum(lengths)), torch.repeat_interleave(torch.tensor(lengths))[None]

    def convolve(row):
        return module(row)[..., : row.shape[2]]

    expected = torch.cat([convolve(row) for row in line.split(lengths, dim=2)], dim=2)
    torch.testing.assert_close(causal_convolution(line, module.weight[:, 0], module.bias, numbers), expected)
    torch.testing.assert_close(convolve_apart(convolve, line, numbers, taps - 1), expected)
    torch.testing.assert_close(causal_convolution(line, module.weight[:, 0], module.bias, None), convolve(line))
