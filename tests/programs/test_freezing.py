"""Frozen parameters, against plain PyTorch with `requires_grad` off."""

from fnmatch import fnmatchcase

import pytest
import torch

from megatrain import InputError
from tests.reference import assert_trains_like, cpu_engine, saved_model, small_config, uneven_batch, whole_state

LOWER = ["model.embed_tokens.*", "model.layers.[0-2].*"]


def frozen_model(folder, family, globs):
    model = saved_model(folder, family)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if any(fnmatchcase(name, glob) for glob in globs):
            parameter.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("family", "globs", "settings"),
    [
        ("llama", LOWER, {"placement": "host", "checkpoint_interval": 2, "beta1": 0.5, "beta2": 0.9, "eps": 1e-4}),
        ("llama", ["*.mlp.*", "model.layers.1.*"], {"placement": "host", "accumulation_size": 2}),
        ("llama", ["model.*"], {}),
        ("llama", ["lm_head.*", "*norm*"], {"uncheckpointed_layers": 3, "depth_first_size": 2, "placement": "host"}),
        ("llama", [*LOWER, "*.k_proj.*", "*.v_proj.*"], {"slice_tokens": 4, "placement": "host"}),
        ("qwen2", ["lm_head.weight", "*.bias"], {"placement": "host", "pack": True}),
        ("mixtral", [*LOWER, "*.experts.*"], {"placement": "host", "offloaded_layers": 1}),
    ],
)
def test_a_partly_frozen_model_trains_like_pytorch(tmp_path, family, globs, settings):
    model = frozen_model(tmp_path, family, globs)
    with cpu_engine(tmp_path, freeze=globs, lr=1e-2, weight_decay=0.1, **settings) as engine:
        assert_trains_like(engine, model)
        engine.backward(uneven_batch(9))
        trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        assert dict(engine.named_gradients()).keys() == trained


@pytest.mark.parametrize(
    "storing",
    [{"moments": "int8", "weights": "bf16"}, {"update_in_backward": True, "clip": 0}, {"optimizer": "adafactor"}],
)
def test_frozen_weights_keep_their_bits_and_a_run_resumes(tmp_path, storing):
    settings = {"freeze": [*LOWER, "*.mlp.*"], "dtype": "bf16", "placement": "host", "lr": 1e-2, **storing}
    with cpu_engine(small_config(), **settings) as engine, cpu_engine(small_config(), **settings) as resumed:
        before = dict(engine.named_weights())
        engine.step(uneven_batch(0))
        engine.save(tmp_path)
        assert resumed.resume(tmp_path) == 1
        for each in (engine, resumed):
            each.step(uneven_batch(1))
        assert torch.equal(whole_state(engine), whole_state(resumed))
        for name, weight in engine.named_weights():
            assert torch.equal(weight, before[name]) == any(fnmatchcase(name, glob) for glob in settings["freeze"])


def test_backward_stops_at_the_lowest_layer_that_trains():
    with cpu_engine(small_config(), freeze=LOWER, placement="host") as engine:
        told = []
        engine.watch = told.append
        engine.step(uneven_batch(0))
        assert [place for place in told if "backward" in place] == ["backward, layer 5 of 5", "backward, layer 4 of 5"]
        downloads = {span.name for span in engine.timeline() if span.name.startswith("gradient of")}
    assert downloads == {"gradient of head", "gradient of layer 4", "gradient of layer 3"}


@pytest.mark.parametrize(
    ("glob", "message"),
    [("model.layers.0", r"Did you mean 'model.layers.0.\*'"), ("lm_haed.weight", "lm_head.weight"), ("*", "every")],
)
def test_a_glob_that_matches_nothing_or_everything_is_refused(glob, message):
    with pytest.raises(InputError, match=message):
        cpu_engine(small_config(), freeze=[glob])
