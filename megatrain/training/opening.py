"""Opens the model that a run names, without its weights."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from megatrain.config.schema import Config, ModelConfig, with_values
from megatrain.data.encoding import Encoder
from megatrain.data.image_tokens import Vision
from megatrain.data.locations import CHATML
from megatrain.data.new_tokens import extend
from megatrain.data.tokenizer import load_tokenizer, read_template
from megatrain.errors import InputError, Unsupported, first_line
from megatrain.hardware.devices import DTYPES
from megatrain.model import routers
from megatrain.model.adapters import added_tokens, own_tokenizer
from megatrain.model.decoder import Decoder
from megatrain.model.hub import commit_of, is_local
from megatrain.model.positions import configured_positions
from megatrain.model.skeleton import load_config, with_depth
from megatrain.model.vocabulary import add_tokens
from megatrain.programs.generating.untrained import Untrained
from megatrain.saving.checkpoints import template_date
from megatrain.settings import MOST_ROW_TOKENS, Settings
from megatrain.training.context import override_rope
from megatrain.training.objectives import find_objective

DEFAULT_SEQ_LEN = 2048  # for plain text and random tokens, whose rows can have any length


def open_model(config: Config) -> tuple[PreTrainedConfig, Encoder]:
    """The model's configuration, and what turns rows into its tokens."""
    config = pinned(config)
    data = config.data
    model = _model_config(config.model)
    template = read_template(data.template) if data.template else None
    pairs = find_objective(config.train.loss).pairs
    today = template_date(config.checkpoint.dir) if config.checkpoint.dir else None
    tokenizer_source = data.tokenizer or config.model.source
    vision = Vision(
        lambda: model,
        config.model.source or data.tokenizer,
        None if template else tokenizer_source,
        data.image_tokens,
        _why_no_images(config),
    )
    encoder = Encoder(data, lambda: load_tokenizer(tokenizer_source, template), today, pairs, vision)
    if data.tokenizer:
        tokens = len(encoder.tokenizer)
        if config.is_tiny:
            model.get_text_config().vocab_size = max(model.get_text_config().vocab_size, tokens)
    added = added_tokens(config.model.adapter, model) if config.model.adapter else []
    if config.model.new_tokens or data.template == CHATML:
        added += extend(encoder.tokenizer, config.model.new_tokens or [], data.template == CHATML)
    if added:
        add_tokens(model, list({token.row: token for token in added}.values()))
    return model, encoder


def pinned(config: Config) -> Config:
    """With a hub model's commit as `model.revision`, so that all its files come from one, and the record names it.

    An adapter to go on from brings its tokenizer, if it has one.
    """
    if not config.data.tokenizer:
        config = replace(config, data=replace(config.data, tokenizer=own_tokenizer(config.model.adapter)))
    model, data = config.model, config.data
    if not model.path or is_local(model.path):
        if model.revision:
            raise InputError(f"model.revision chooses within a hub repository, but {model.path} is a folder.")
        return config
    if "@" in model.path:
        raise InputError(f"model.path={model.path} is no hub name. Give what follows the @ as model.revision.")
    try:
        model = replace(model, revision=commit_of(str(model.source)))
    except Exception as error:  # of the hub or the network
        if model.revision:
            raise InputError(f"Cannot find model.revision={model.revision}: {first_line(error)}") from error
        return config  # loading the model says what is wrong
    data = replace(data, tokenizer=model.source) if data.tokenizer == model.path else data
    return replace(config, model=model, data=data)


def open_decoder(model: PreTrainedConfig, settings: Settings) -> Decoder:
    assert settings.dtype is not None
    return Decoder.of(model, DTYPES[settings.dtype], settings)


def open_before_rows(model: PreTrainedConfig, settings: Settings) -> Decoder:
    """Before it is known whether the rows have images. What names the tower's parameters is valid only if they do."""
    try:
        return open_decoder(model, settings)
    except InputError as for_text:
        with suppress(InputError, Unsupported):
            return open_decoder(model, replace(settings, image_share=1))
        raise for_text


def open_untrained(config: Config, model: PreTrainedConfig) -> tuple[Untrained, Config]:
    """The model for a task that only generates, and the configuration as its record holds it."""
    config = replace(config, train=replace(config.train, seq_len=usual_length(config, model)))
    untrained = Untrained(model, config.settings())
    filled_in = {"train.dtype": untrained.dtype_name, "model.layers": len(untrained.decoder.layers)}
    return untrained, with_values(config, filled_in)


def usual_length(config: Config, model: PreTrainedConfig) -> int:
    return config.train.seq_len or min(DEFAULT_SEQ_LEN, own_limit(model))


def own_limit(model: PreTrainedConfig) -> int:
    """The longest row that the model has positions for."""
    return configured_positions(model) or MOST_ROW_TOKENS


def _why_no_images(config: Config) -> str | None:
    if config.system.name != "megatrain":
        return "Only system=megatrain trains on images."
    return "A teacher cannot be shown images, so distillation takes only text." if config.train.teacher else None


def _model_config(model: ModelConfig) -> PreTrainedConfig:
    if model.source:
        config = load_config(model.source)
    else:
        try:
            config = AutoConfig.for_model(**_widened(model.shape, model.width))
        except InputError:
            raise
        except Exception as error:  # each config class validates in its own way
            raise InputError(f"Bad model.shape: {first_line(error)[:200]}") from error
    override_rope(config, model)
    if model.router_loss is not None:
        routers.set_coefficient(config, model.router_loss)
    return with_depth(config, model.layers) if model.layers else config


def _widened(shape: dict[str, Any], width: float) -> dict[str, Any]:
    """Heads keep their size and grow in number."""
    keys = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    scaled = {key: shape[key] * width for key in keys if key in shape}
    for key, value in scaled.items():
        if value != int(value):
            raise InputError(f"model.width={width:g} would make {key} {value:g}, which is not a whole number.")
    return {**shape, **{key: int(value) for key, value in scaled.items()}}
