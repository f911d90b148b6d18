"""fp8 checkpoints load as the numbers that they stand for."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from megatrain import InputError, Unsupported
from megatrain.model import fp8
from tests.model import survey
from tests.model.small import small
from tests.reference import cpu_engine

_COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
_FLOAT_8 = {"type": "float", "num_bits": 8}
FORMS = {
    "blocks": ({"quant_method": "fp8", "weight_block_size": [20, 12]}, "_scale_inv", (20, 12)),
    "tensor": ({"quant_method": "fp8", "weight_block_size": None}, "_scale_inv", (99, 99)),
    "rows": ({"quant_method": "fbgemm_fp8"}, "_scale", (1, 99)),
    "compressed": (
        {**_COMPRESSED, "config_groups": {"0": {"weights": {"block_structure": [20, 12]}}}},
        "_scale",
        (20, 12),
    ),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", (99, 99)),
    "modelopt's file": ({"quantization": {"quant_algo": "FP8"}}, "_scale", (99, 99), "hf_quant_config.json"),
    "naive": (
        {**_COMPRESSED, "format": "naive-quantized", "config_groups": {"0": {"weights": _FLOAT_8}}},
        "_scale",
        (1, 99),
        "compression_config",
    ),
}


def quantized(shape, block):
    """Values, scales, and their meaning worked out one number at a time."""
    values = torch.randn(shape).to(torch.float8_e4m3fn)
    scales = torch.rand(-(-shape[0] // block[0]), -(-shape[1] // block[1])) / 10
    rows, columns = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    return values, scales, values.float() * scales[rows // block[0], columns // block[1]]


def save_quantized(folder, quantization, ending, block, place="quantization_config"):
    """Returns what each tensor stands for."""
    survey.save(small("deepseek_v3"), folder)
    tensors = {**survey.tensors_in(folder), "model.layers.4.eh_proj.weight": torch.zeros(32, 64)}  # a prediction layer
    meant = dict(tensors)
    for key in [key for key in tensors if key.endswith("proj.weight")]:
        tensors[key], scales, meant[key] = quantized(tensors[key].shape, block)
        tensors[key + ending] = scales.squeeze() if scales.numel() == 1 else scales
        tensors[key.replace("weight", "input_scale")] = torch.ones(())
    save_file(tensors, folder / "model.safetensors")
    state(folder, place, quantization)
    return meant


def state(folder, place, quantization):
    """In a file of its own, or under a key of config.json."""
    if place.endswith(".json"):
        (folder / place).write_text(json.dumps(quantization))
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, place: quantization}))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_an_fp8_checkpoint_loads_and_exports_dequantized(tmp_path, form):
    meant = save_quantized(tmp_path / "model", *FORMS[form])
    with cpu_engine(tmp_path / "model") as engine:
        engine.export(tmp_path / "tuned")
    torch.testing.assert_close(survey.tensors_in(tmp_path / "tuned"), meant, rtol=0, atol=0)
    assert not vars(AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").config).keys() & fp8.STATED_IN


@given(*[st.tuples(st.integers(1, 9), st.integers(1, 9))] * 2)
def test_blocks_may_end_short(shape, block):
    values, scales, meant = quantized(shape, block)
    assert torch.equal(fp8.dequantize(values, scales, list(block)), meant)
    assert torch.equal(fp8.dequantize(values.expand(2, *shape), scales.expand(2, -1, -1), list(block))[1], meant)


KEY = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({f"{KEY}_scale_inv": None}, InputError, "lack its scales"),
        ({f"{KEY}_scale_inv": torch.ones(5, 5)}, InputError, "does not suit its scales"),
        ({KEY: torch.ones(48, 16, dtype=torch.int8)}, Unsupported, "quantized as I8"),
    ],
)
def test_what_cannot_be_dequantized_is_refused(tmp_path, change, error, message):
    save_quantized(tmp_path, *FORMS["blocks"])
    tensors = {key: value for key, value in (survey.tensors_in(tmp_path) | change).items() if value is not None}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(error, match=message):
        cpu_engine(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {KEY: torch.ones(48, 32, dtype=torch.int8)},
        {KEY: torch.ones(48, 4, dtype=torch.int32), KEY.replace("weight", "scales"): torch.ones(48, 1)},
        {"model.layers.1.mlp.experts.0.up_proj.weight": torch.ones(16, 32, dtype=torch.uint8)},
        {f"{KEY}_scale": torch.ones(48, 1)},
        {KEY.replace("weight", "pre_quant_scale"): torch.ones(32)},
        {KEY: torch.ones(48, 32).to(torch.float8_e4m3fn), f"{KEY}_scale": torch.ones(())}
        | {f"{KEY}_zero_point": torch.ones(())},
    ],
)
def test_quantization_that_only_the_tensors_show_is_refused(tmp_path, change):
    survey.save(small("deepseek_v3"), tmp_path)
    save_file(survey.tensors_in(tmp_path) | change, tmp_path / "model.safetensors")
    with pytest.raises(Unsupported, match="quantized"):
        cpu_engine(tmp_path)


@pytest.mark.parametrize(
    ("place", "quantization"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("compression_config", {**_COMPRESSED, "format": "int-quantized"}),
        ("quantization", {"bits": 4, "group_size": 64}),
    ],
)
def test_another_quantization_is_refused_wherever_it_is_stated(tmp_path, place, quantization):
    survey.save(small("llama"), tmp_path)
    state(tmp_path, place, quantization)
    with pytest.raises(Unsupported, match="quantized"):
        cpu_engine(tmp_path)
