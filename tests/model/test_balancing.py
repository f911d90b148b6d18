"""A balancing loss equals the model's own, or is refused."""

import pytest
import torch
from transformers.models.mixtral import modeling_mixtral

from megatrain import Batch, InputError, Unsupported
from megatrain.model import routers
from megatrain.model.decoder import Decoder
from tests.model import survey
from tests.model.small import small
from tests.reference import assert_same_loss_and_gradients, cpu_engine, uneven_batch


def balanced(model_type, coefficient=0.3):
    config = small(model_type)
    routers.set_coefficient(config, coefficient)
    return config


def test_jetmoes_loss_has_its_own_coefficient_and_counts_the_routers_of_its_attention(tmp_path):
    config = balanced("jetmoe")
    config.router_aux_loss_coef = 0.9  # which this family never reads
    survey.save(config, tmp_path)
    model, tokens = survey.load(tmp_path), torch.arange(3, 15)[None]
    assert model.aux_loss_coef == 0.3
    with cpu_engine(tmp_path, micro_batch_size=2, accumulation_size=4) as engine:
        assert_same_loss_and_gradients(engine, model, uneven_batch(0))
        engine.update(lr=0)
        theirs = model(tokens, labels=tokens, output_router_logits=True).loss.item()
        assert engine.backward(Batch(tokens.tolist())).loss == pytest.approx(theirs, rel=2e-6)


@pytest.mark.parametrize("fault", ["scale", "mask", "layers"])
def test_a_loss_that_differs_from_ours_is_refused_and_zero_turns_it_off(monkeypatch, fault):
    usual = modeling_mixtral.load_balancing_loss_func

    def unusual(logits, experts, chosen, mask):
        if fault == "scale":
            return usual(logits, experts, chosen, mask) / chosen
        return usual(logits, experts, chosen) if fault == "mask" else usual(logits[1:], experts, chosen, mask)

    config = balanced("mixtral")
    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", unusual)
    with pytest.raises(Unsupported, match=r"kind of its own. model.router_loss=0"):
        Decoder(config, torch.float32)
    routers.set_coefficient(config, 0)
    assert not Decoder(config, torch.float32).size().router_loss


def test_a_coefficient_is_refused_where_there_is_no_loss():
    with pytest.raises(InputError, match="has none for 'llama'"):
        balanced("llama")


def test_the_loss_of_a_model_whose_indexer_has_ties_does_not_depend_on_micro_batches(tmp_path):
    survey.save(balanced("qwen4_exp", 0.5), tmp_path)
    with cpu_engine(tmp_path, micro_batch_size=2, accumulation_size=4) as engine:
        assert_same_loss_and_gradients(engine, survey.load(tmp_path), uneven_batch(0))
