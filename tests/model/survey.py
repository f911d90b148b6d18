"""Tries every language model in transformers at a small size, against plain training.

`python -m tests.model.survey` writes publishing/models.json, from which `python -m publishing` makes the docs' table.
With model types as arguments, it only prints what it finds for those.
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM
from transformers.models.auto import modeling_auto

from megatrain import MegaTrainError, SpeedWarning, Unsupported
from megatrain.model import routers
from megatrain.model.decoder import Decoder
from megatrain.model.probe import NEEDS_MEDIA
from tests.model.small import small
from tests.reference import assert_same_loss_and_gradients, assert_trains_like, cpu_engine, uneven_batch

FINDINGS = Path(__file__).parents[2] / "publishing/models.json"
CAUSAL, MULTIMODAL = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)
MODEL_TYPES = sorted({*CAUSAL, *MULTIMODAL})

_PLAINEST = {"attn_implementation": "eager", "experts_implementation": "eager"}
_MOST_PARAMETERS = 30e6


def save(config, folder):
    """As such a model is published, with its towers. No weight or stored buffer is left at a round value."""
    auto = AutoModelForMultimodalLM if config.model_type in MULTIMODAL else AutoModelForCausalLM
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("its configuration did not become small")
    torch.manual_seed(0)
    model = auto.from_config(config)
    buffers = dict(model.named_buffers())
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            is_pattern = name in buffers and tensor.any()  # such as a mask, whose zeros must stay
            tensor.nan_to_num_(0).add_(0.05 * torch.randn_like(tensor) * (tensor if is_pattern else 1))
    model.save_pretrained(folder)


def load(folder):
    """The model whose parameters have the engine's names."""
    is_causal = json.loads((folder / "config.json").read_text())["model_type"] in CAUSAL
    auto = AutoModelForCausalLM if is_causal else AutoModelForMultimodalLM
    model, report = auto.from_pretrained(folder, **_PLAINEST, output_loading_info=True)
    assert not report["missing_keys"], "transformers does not load what it saved"
    with torch.device("meta"):  # loading thaws what the model's own code froze, such as RoFormer's table of sines
        for name, parameter in auto.from_config(model.config, **_PLAINEST).named_parameters():
            if not parameter.requires_grad:
                model.get_parameter(name).requires_grad_(False)
    return model.train()


def tensors_in(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def assert_agrees(source, **settings):
    """Two steps' losses, gradients and weights, and then the export."""
    model, tuned = load(source), source.with_name("tuned")
    choices = {"placement": "host", "micro_batch_size": 4, "uncheckpointed_layers": 1, "checkpoint_interval": 2}
    # Clipped this far, a gradient that is only rounding stays below Adam's epsilon, and does not become a whole step.
    with cpu_engine(source, lr=1e-3, weight_decay=0.1, clip=0.01, **choices | settings) as engine:
        assert_trains_like(engine, model, steps=2)
        engine.export(tuned)
    assert tensors_in(tuned).keys() == tensors_in(source).keys()
    torch.testing.assert_close(load(tuned).state_dict(), model.state_dict(), rtol=0, atol=0)


def examine(model_type, folder):
    """What the docs' table says of it. Raises if the engine crashes, or differs from plain training."""
    source = folder / "model"
    try:
        config = small(model_type)
    except Exception as error:
        return {"untried": _said(error)}
    try:
        decoder = Decoder(config, torch.float32)
    except Unsupported as error:
        refusal = str(error).partition("supported: ")[2]
        is_ours = error.__context__ is None or NEEDS_MEDIA in refusal or not _fault_in_plain(config, source)
        return {"refused" if is_ours else "untried": refusal}
    if fault := _fault_in_plain(config, source):
        return {"untried": fault}
    assert_agrees(source)
    found = {
        "towers": config.get_text_config() is not config or bool(decoder.left_out),
        "experts": decoder.has_experts,
        "scans": sorted(decoder.structure.kernels.missing_scans),
        "packing": _follows(source, pack=True),
        "slices": _follows(source, slice_tokens=8),
    }
    if routers.has_loss(decoder.model) and decoder.has_experts:
        routers.set_coefficient(config, 0.5)
        save(config, folder / "balanced")
        found["balancing"] = _follows(folder / "balanced", micro_batch_size=2, accumulation_size=4)
    return found


def _fault_in_plain(config, source):
    """Why plain transformers cannot train this configuration on text, if it cannot."""
    try:
        save(config, source)
        load(source)(input_ids=torch.ones((2, 5), dtype=torch.long), use_cache=False).logits.sum().backward()
    except Exception as error:
        return _said(error)
    return None


def _said(error):
    return " ".join(str(error).split())[:200]


def _follows(source, **settings):
    """True if it agrees with plain training under these settings, and False if they are refused."""
    try:
        with cpu_engine(source, **settings) as engine:
            assert_same_loss_and_gradients(engine, load(source), uneven_batch(0))
    except MegaTrainError:
        return False
    return True


def main(model_types):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", SpeedWarning)
    findings = {}
    for model_type in model_types or MODEL_TYPES:
        with tempfile.TemporaryDirectory() as folder:
            findings[model_type] = examine(model_type, Path(folder))
        print(model_type, findings[model_type], flush=True)
    if not model_types:
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(found)}" for name, found in findings.items())
        FINDINGS.write_text(f'{{"transformers": "{transformers.__version__}", "models": {{\n{lines}\n}}}}\n')


if __name__ == "__main__":
    main(sys.argv[1:])
