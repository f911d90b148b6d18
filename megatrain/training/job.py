"""Reads everything that a run names, so that bad input is found before any weight is loaded."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from megatrain.config import Config, ModelConfig
from megatrain.data.encoding import Encoder, load_tokenizer
from megatrain.data.files import read_rows
from megatrain.data.sources import Epochs, RandomTokens, Rows, Source, builtin_rows
from megatrain.engine.decoder import Decoder
from megatrain.engine.engine import DTYPES, choose_device
from megatrain.engine.plan import compute_dtype
from megatrain.engine.skeleton import load_config, with_depth
from megatrain.errors import InputError, first_line

DEFAULT_SEQ_LEN = 2048  # for model.path, unless the model's own limit is lower


@dataclass(frozen=True)
class Job:
    config: Config  # with no default left open
    model: PreTrainedConfig
    decoder: Decoder
    device: torch.device
    source: Source
    rows: Rows | None  # None for random tokens


def prepare(config: Config) -> Job:
    model = _model_config(config.model)
    text = model.get_text_config()
    tokenizer = cache(lambda: load_tokenizer(config.data.tokenizer or config.model.path))
    if config.data.tokenizer:
        tokens = len(tokenizer())
        if config.is_tiny:
            text.vocab_size = max(text.vocab_size, tokens)

    device = choose_device()
    dtype = compute_dtype(config.train.dtype, device.type == "cuda")
    decoder = Decoder(model, DTYPES[dtype])
    train = config.train
    seq_len = train.seq_len or min(DEFAULT_SEQ_LEN, getattr(text, "max_position_embeddings", DEFAULT_SEQ_LEN))
    decoder.check_length(seq_len)
    assert train.batch_size is not None

    source: Source
    if config.data.path or config.model.path or config.is_tiny:
        stored = read_rows(config.data.path) if config.data.path else builtin_rows()
        rows = Rows(stored, Encoder(tokenizer), seq_len, decoder.vocabulary)
        source = Epochs(rows, train.batch_size, config.data.shuffle, train.seed)
    else:
        rows, source = None, RandomTokens(decoder.vocabulary, train.batch_size, seq_len, train.seed)

    train = replace(train, steps=train.steps or source.steps_per_epoch, seq_len=seq_len, dtype=dtype)
    config = replace(config, train=train, model=replace(config.model, layers=len(decoder.layers)))
    return Job(config, model, decoder, device, source, rows)


def _model_config(model: ModelConfig) -> PreTrainedConfig:
    if model.path:
        config = load_config(model.path)
    else:
        try:
            config = AutoConfig.for_model(**_widened(model.shape, model.width))
        except InputError:
            raise
        except Exception as error:  # each config class validates in its own way
            raise InputError(f"Bad model.shape: {first_line(error)[:200]}") from error
    return with_depth(config, model.layers) if model.layers else config


def _widened(shape: dict[str, Any], width: float) -> dict[str, Any]:
    """Heads keep their size and grow in number."""
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    scaled = {key: shape[key] * width for key in keys if key in shape}
    for key, value in scaled.items():
        if value != int(value):
            raise InputError(f"model.width={width:g} would make {key} {value:g}, which is not a whole number.")
    return {**shape, **{key: int(value) for key, value in scaled.items()}}
