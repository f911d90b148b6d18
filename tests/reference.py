"""Small models of many families, and plain transformers with torch's AdamW to compare against."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from megatrain import Batch, Engine, Settings
from megatrain.model import hybrid

VOCABULARY = 97
ROWS, WIDTH = 6, 14

_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 5, "num_attention_heads": 4}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 64}
_ALTERNATING = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"]}
_ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}

FAMILIES = {
    "llama": _LLAMA,
    "qwen2": {**_LLAMA, **_ALTERNATING, "use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": {**_LLAMA, "head_dim": 16},
    "mistral": {**_LLAMA, "sliding_window": 4},
    # Caps this low bite on small random weights.
    "gemma2": {**_LLAMA, **_ALTERNATING, "head_dim": 8, "attn_logit_softcapping": 0.05, "final_logit_softcapping": 1.0},
    "gemma3_text": {**_LLAMA, **_ALTERNATING, "head_dim": 8, "query_pre_attn_scalar": 2},
    "granite": {**_LLAMA, "embedding_multiplier": 3.0, "logits_scaling": 0.5, "attention_multiplier": 2.0},
    "granite_swa": {**_LLAMA, **_ALTERNATING},  # has attention sinks
    "cohere": {**_LLAMA, "logit_scale": 0.5, "use_qk_norm": True},
    "phi3": _LLAMA,
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 48},
    "bloom": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.0},
    "mixtral": {**_LLAMA, **_ROUTED, "num_local_experts": 8},
    "qwen3_moe": {**_LLAMA, **_ROUTED, "num_experts": 32, "moe_intermediate_size": 8, "mlp_only_layers": [1]},
    "gpt_oss": {**_LLAMA, **_ROUTED, **_ALTERNATING, "num_local_experts": 8, "head_dim": 8, "intermediate_size": 32},
}


def small_config(family="llama", **changes):
    return AutoConfig.for_model(family, **{**_COMMON, **FAMILIES.get(family, {}), **changes})


def saved_model(folder, family="llama", **changes):
    """A plain model with no parameter left at a round starting value, saved in `folder`."""
    torch.manual_seed(0)
    plainest = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(small_config(family, **changes), **plainest).train()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model


def cpu_engine(model, **settings):
    """Rows are computed one by one unless a test asks otherwise, since many tests fill a batch with equal rows."""
    usual = {"batch_size": ROWS, "seq_len": WIDTH, "device": "cpu", "share_prefixes": False}
    return Engine(model, Settings(**usual | settings))


def uneven_batch(seed, rows=ROWS, width=WIDTH, vocabulary=VOCABULARY):
    """Rows of several lengths, each with a prompt that holds no targets."""
    random = np.random.default_rng(seed)
    lengths = [width, *random.integers(3, width + 1, size=rows - 1)]
    input_ids = [random.integers(vocabulary, size=length) for length in lengths]
    return Batch(input_ids, [np.where(np.arange(len(row)) < random.integers(len(row)), -100, row) for row in input_ids])


def plain_loss(model, batch):
    def padded(rows, filler):
        return pad_sequence([torch.tensor(row) for row in rows], True, filler).to(model.device)

    mask = padded([[1] * length for length in batch.lengths], 0)
    config = model.config.get_text_config()
    asked = {"output_router_logits": True} if getattr(config, "output_router_logits", False) else {}
    # transformers 5.17 would call an installed GPU kernel with a CPU's tensors.
    with hybrid._in_plain_pytorch(lambda: model.device.type == "cpu"):
        output = model(input_ids=padded(batch.input_ids, 0), attention_mask=mask, use_cache=False, **asked)
    loss = torch.nn.functional.cross_entropy(
        output.logits[:, :-1].flatten(0, 1).float(), padded(batch.labels, -100)[:, 1:].flatten()
    )
    balanced = model.training and output.get("aux_loss") is not None
    if not balanced:
        return loss
    copied = getattr(model, "aux_loss_coef", None) or getattr(model, "router_aux_loss_coef", None)
    return loss + (copied or config.router_aux_loss_coef) * output.aux_loss


class PlainTrainer:
    def __init__(self, model, lr, weight_decay=0.01, clip=1.0, autocast=False, **adamw):
        self.model, self.clip, self.autocast = model, clip, autocast
        groups = {True: [], False: []}
        for name, parameter in model.named_parameters():
            owner, attribute = ("", *name.split("."))[-2:]
            groups[parameter.ndim > 1 and "norm" not in owner and "bias" not in attribute].append(parameter)
        self.optimizer = torch.optim.AdamW(
            [{"params": groups[True], "weight_decay": weight_decay}, {"params": groups[False], "weight_decay": 0}],
            lr,
            **adamw,
        )

    def step(self, batch):
        """The loss, and the norm and gradients before clipping."""
        self.optimizer.zero_grad()
        with torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.autocast):
            loss = plain_loss(self.model, batch)
        loss.backward()
        gradients = {
            name: parameter.grad.to("cpu", copy=True)
            for name, parameter in self.model.named_parameters()
            if parameter.grad is not None
        }
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip or torch.inf)
        self.optimizer.step()
        return loss.item(), norm.item(), gradients


def assert_same_gradients(ours, theirs, tolerance=2e-5):
    """Each within `tolerance` of its own norm. The floor is for gradients that are zero but for rounding."""
    assert ours.keys() >= theirs.keys()
    assert not any(ours[name].any() for name in ours.keys() - theirs.keys())  # which autograd gave none
    floor = 1e-2 * torch.cat([gradient.flatten() for gradient in theirs.values()]).norm()
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() <= tolerance * (gradient.norm() + floor), name


def assert_same_loss_and_gradients(engine, model, batch):
    loss, _, gradients = PlainTrainer(model, lr=0).step(batch)
    assert abs(engine.backward(batch).loss - loss) <= 2e-6 * loss
    assert_same_gradients(dict(engine.named_gradients()), gradients)


def assert_trains_like(engine, model, steps=3, batches=uneven_batch):
    settings = engine.settings
    adamw = {"betas": (settings.beta1, settings.beta2), "eps": settings.eps}
    plain = PlainTrainer(model, settings.lr, settings.weight_decay, settings.clip, **adamw)
    for step in range(steps):
        before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
        loss, norm, gradients = plain.step(batches(step))
        result = engine.backward(batches(step))
        assert abs(result.loss - loss) <= 2e-6 * loss
        assert abs(result.grad_norm - norm) <= 1e-5 * norm
        assert_same_gradients(dict(engine.named_gradients()), gradients)
        engine.update()
        # Adam turns a gradient that is only rounding into a real step. So weights are judged against the size of the
        # whole step, and both sides go on from the same weights, each with its own moments.
        ours = dict(engine.named_weights())
        moved = torch.cat([(weight - before[name]).flatten() for name, weight in ours.items()]).norm()
        for name in ours:
            parameter = model.get_parameter(name)
            assert (ours[name] - parameter).norm() <= 1e-3 * moved, name
            parameter.data.copy_(ours[name])


def whole_state(engine):
    return torch.cat([values.flatten().float() for part in engine.state_parts() for values in part.values()])
