"""Reads everything that a run names, so that bad input is found before any weight is loaded."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from megatrain.config.schema import Config, ModelConfig
from megatrain.data.encoding import Encoder
from megatrain.data.findings import Findings
from megatrain.data.parallel_encoding import Encoding
from megatrain.data.rows import ENCODING, Rows, Taken
from megatrain.data.sources import Epochs, RandomTokens, Source
from megatrain.data.splits import Splits, Tell
from megatrain.data.tokenizer import load_tokenizer, read_template
from megatrain.errors import InputError, Unsupported, first_line
from megatrain.hardware.devices import DTYPES, check_gpu, choose_device
from megatrain.model import mxfp4, routers
from megatrain.model.attention import packs_faster
from megatrain.model.decoder import Decoder
from megatrain.model.skeleton import load_config, with_depth
from megatrain.planning.choices import check_settings
from megatrain.planning.workload import compute_dtype
from megatrain.runtime import fp8_products
from megatrain.saving.checkpoints import template_date
from megatrain.saving.export import Origin
from megatrain.saving.identity import DATE, Identity, identify
from megatrain.settings import RANGES, ROW_ALIGNMENT, Settings
from megatrain.training.answers import check_scoring
from megatrain.training.context import override_rope
from megatrain.training.schedules import share_of

CACHE = ".cache"  # under `results_dir`, for encoded rows
DEFAULT_SEQ_LEN = 2048  # of rows that can have any length: plain text, and random tokens


@dataclass(frozen=True)
class Job:
    config: Config  # with no default left open
    settings: Settings
    model: PreTrainedConfig
    decoder: Decoder
    device: torch.device
    encoder: Encoder
    source: Source
    rows: Rows | None  # None for random tokens
    eval_rows: Rows | None
    example: str | None  # the first row, with its targets marked
    tokenizer: PreTrainedTokenizerBase | None  # to export
    origin: Origin

    def evaluation_batches(self) -> Iterator[Taken]:
        if rows := self.eval_rows:
            size = self.settings.batch_size // rows.summary.sides
            yield from (rows.take(range(first, min(first + size, len(rows)))) for first in range(0, len(rows), size))

    def identity(self) -> Identity:
        config, rows = self.config, self.rows
        data = {
            "rows": f"random, of {config.train.seq_len} tokens" if rows is None else rows.summary.fingerprint,
            "train.batch_size": config.train.batch_size,
            "train.seed": config.train.seed,
            "train.loss": config.train.loss,
            "data.shuffle": config.data.shuffle,
            "data.lengths": config.data.lengths,
            "encoding": ENCODING,
            DATE: self.encoder.today.isoformat(),
        }
        revised_in = rows.summary.findings.revised_in if rows else 0
        return replace(identify(self.decoder, config.model.path, self.settings), data=data, revised=revised_in)


def open_model(config: Config) -> tuple[PreTrainedConfig, Encoder]:
    """The model's configuration, and what turns rows into its tokens."""
    data = config.data
    model = _model_config(config.model)
    template = read_template(data.template) if data.template else None
    is_dpo = config.train.loss == "dpo"
    today = template_date(config.checkpoint.dir) if config.checkpoint.dir else None
    encoder = Encoder(data, lambda: load_tokenizer(data.tokenizer or config.model.path, template), today, is_dpo)
    if data.tokenizer:
        tokens = len(encoder.tokenizer)
        if config.is_tiny:
            model.get_text_config().vocab_size = max(model.get_text_config().vocab_size, tokens)
    return model, encoder


def open_splits(config: Config, model: PreTrainedConfig, encoder: Encoder, tell: Tell) -> Splits:
    """Without `train.seq_len`, only the model's own limit cuts a row."""
    vocabulary = model.get_text_config().vocab_size
    encoding = Encoding(encoder, config.train.seq_len or _own_limit(model), vocabulary, usual_length(config, model))
    return Splits(encoding, Path(config.results_dir).expanduser() / CACHE, tell)


def usual_length(config: Config, model: PreTrainedConfig) -> int:
    return config.train.seq_len or min(DEFAULT_SEQ_LEN, _own_limit(model))


def _own_limit(model: PreTrainedConfig) -> int:
    return getattr(model.get_text_config(), "max_position_embeddings", None) or int(RANGES["seq_len"][1])


@dataclass(frozen=True)
class Batches:
    """What a run steps through."""

    source: Source
    rows: Rows | None  # None for random tokens
    eval_rows: Rows | None
    steps: int
    longest: int  # of the rows, evaluated ones included

    def fitted(self, settings: Settings) -> Settings:
        """Memory is planned for the rows that there are, and not for a limit that none of them reaches."""
        if self.rows is not None:
            batch_size = min(settings.batch_size, len(self.rows)) * self.rows.summary.sides
            seq_len = min(settings.seq_len, -(-self.longest // ROW_ALIGNMENT) * ROW_ALIGNMENT)
            settings = replace(settings, seq_len=seq_len, batch_size=batch_size)
        if self.source.is_uneven or settings.pack:
            settings = replace(settings, batch_tokens=self.source.most_tokens(self.steps))
        return settings


def read_batches(config: Config, model: PreTrainedConfig, encoder: Encoder, tell: Tell) -> Batches:
    data, train, splits = config.data, config.train, open_splits(config, model, encoder, tell)
    assert train.batch_size is not None
    # These come first, because they are fewer, and their faults should not wait for the others.
    eval_rows = splits.evaluation() if data.eval_path or (data.holdout and data.path) else None
    rows = None if config.has_random_tokens else splits.training()
    source: Source
    if rows is None:
        vocabulary, longest = model.get_text_config().vocab_size, usual_length(config, model)
        source = RandomTokens(vocabulary, train.batch_size, longest, train.seed, data.lengths)
    else:
        source, longest = Epochs(rows, train.batch_size, data.shuffle, train.seed), rows.longest
    steps = train.steps or share_of(source.steps_per_epoch, train.epochs or 1)
    return Batches(source, rows, eval_rows, steps, max(longest, eval_rows.longest if eval_rows else 0))


def prepare(config: Config, tell: Tell) -> Job:
    data, train = config.data, config.train
    _check_system(config)
    model, encoder = open_model(config)
    if config.export_mxfp4:
        mxfp4.check_packable(model)
    device = choose_device()
    dtype = compute_dtype(train.dtype, device.type == "cuda")
    check_gpu(device, DTYPES[dtype])
    seq_len = usual_length(config, model)
    asked, config = config, replace(config, train=replace(train, seq_len=seq_len, dtype=dtype))
    decoder = open_decoder(model, config.settings())
    check_settings(config.settings())
    if config.system.fp8:
        fp8_products.check_available(device)
    if train.loss == "dpo" and routers.loss_coefficient(decoder.model):
        raise Unsupported("train.loss=dpo has no balancing loss. Set model.router_loss=0.")

    batches = read_batches(asked, model, encoder, tell)
    source, rows, eval_rows, example = batches.source, batches.rows, batches.eval_rows, None
    if eval_rows and config.measure.exact_match:
        check_scoring(eval_rows, decoder, device)
    if rows:
        first, is_text = rows.take([0]), rows.summary.findings.used_tokenizer
        example = encoder.show(first.input_ids[0].tolist(), first.labels[0].tolist(), is_text)

    pack = source.is_uneven and packs_faster(decoder.config, device, DTYPES[dtype]) if data.pack is None else data.pack
    config = replace(
        config,
        train=replace(config.train, steps=batches.steps, seq_len=max(seq_len, batches.longest)),
        model=replace(config.model, layers=len(decoder.layers)),
        data=replace(data, pack=pack),
        optim=replace(config.optim, lr=config.settings().rate(decoder.structure.hidden_size)),
    )
    settings = batches.fitted(config.settings())
    if batches.longest > seq_len:  # such rows may need another attention
        decoder = open_decoder(model, settings)
    origin, tokenizer = _origin(config, dtype, rows), None
    if config.exports and origin.has_tokenizer:
        with suppress(InputError):  # a model that trains on ready ids need not have one
            tokenizer = encoder.tokenizer
    return Job(config, settings, model, decoder, device, encoder, source, rows, eval_rows, example, tokenizer, origin)


def open_decoder(model: PreTrainedConfig, settings: Settings) -> Decoder:
    assert settings.dtype is not None
    rows = (settings.seq_len, settings.pack, bool(settings.slice_tokens))
    decoder = Decoder(model, DTYPES[settings.dtype], *rows, settings.freeze, settings.ranks)
    decoder.check_length(settings.seq_len)
    return decoder


def _check_system(config: Config) -> None:
    if config.model.fold and (config.system.name, config.system.placement) != ("megatrain", "host"):
        raise Unsupported("model.fold works only with system=megatrain and system.placement=host.")
    if config.system.name == "megatrain":
        return
    if config.system.name.startswith("native") and config.parallel.ranks:
        raise Unsupported("system=native is one process. system=fsdp is PyTorch on several ranks.")
    if config.optim.name != "adamw":
        raise Unsupported(f"Only system=megatrain has optim.name={config.optim.name}. The baselines run AdamW.")
    if config.model.freeze or config.train.loss != "sft":
        raise Unsupported(f"Only system=megatrain has {'model.freeze' if config.model.freeze else 'train.loss=dpo'}.")


def _origin(config: Config, dtype: str, rows: Rows | None) -> Origin:
    data, findings = config.data, rows.summary.findings if rows else Findings()
    template = read_template(data.template) if data.template else None
    has_tokenizer = bool(config.model.path or data.tokenizer or template or findings.used_tokenizer)
    return Origin(dtype, config.model.path, data.tokenizer, template, findings.stop_tokens, has_tokenizer)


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
