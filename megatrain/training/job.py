"""Reads everything that a run names, so that bad input is found before any weight is loaded."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from megatrain.config.schema import Config, dotted
from megatrain.data.encoding import Encoder
from megatrain.data.findings import Findings
from megatrain.data.locations import CHATML
from megatrain.data.mixing import Mixture, shares_of
from megatrain.data.new_tokens import TURN_END
from megatrain.data.prompt_rows import PromptRows
from megatrain.data.rows import ENCODING, Rows, Taken
from megatrain.data.sources import Epochs, Source
from megatrain.data.splits import Tell
from megatrain.data.tokenizer import read_template
from megatrain.errors import InputError, Unsupported
from megatrain.hardware.devices import DTYPES, check_gpu, choose_device
from megatrain.model import mxfp4, routers
from megatrain.model.attention import packs_faster
from megatrain.model.decoder import Decoder
from megatrain.planning.choices import check_settings
from megatrain.planning.workload import compute_dtype
from megatrain.programs.teacher import Teacher
from megatrain.runtime import fp8_products
from megatrain.saving.export import Origin
from megatrain.saving.identity import DATE, Identity, identify
from megatrain.settings import Settings
from megatrain.training.batches import KEEPS_TOGETHER, keeps_together, read_batches
from megatrain.training.delegating import DelegatedGrpo
from megatrain.training.objective import Objective
from megatrain.training.objectives import find_objective
from megatrain.training.opening import open_before_rows, open_decoder, open_model, pinned, usual_length
from megatrain.training.replies import Questions, stop_tokens, text_of
from megatrain.training.rewards import Rewards
from megatrain.training.teachers import open_teacher


@dataclass(frozen=True)
class Job:
    config: Config  # with every default filled in
    settings: Settings
    objective: type[Objective]
    model: PreTrainedConfig
    decoder: Decoder
    device: torch.device
    encoder: Encoder
    source: Source
    rows: Rows | None  # None for random tokens
    eval_rows: Rows | None
    example: str | None  # the first row, with its targets marked
    tokenizer: PreTrainedTokenizerBase | None  # the one that an export gets
    origin: Origin
    rewards: Rewards | None
    teacher: Teacher | None  # without its weights
    questions: Questions | None = None  # that each evaluation generates replies to

    @property
    def steps(self) -> int:
        assert self.config.train.steps is not None
        return self.config.train.steps

    @property
    def stop_tokens(self) -> list[int]:
        """Those that end a sample. A reply to random tokens never ends early."""
        if not (self.rows and self.config.train.samples):
            return []
        stops = stop_tokens(self.config, self.encoder, self.rows.summary.findings)
        return [token for token in stops if token < self.decoder.vocabulary]

    def text_of(self, tokens: Sequence[int]) -> str:
        """A model that trains on ready ids need not have a tokenizer. Its text is then the ids."""
        return text_of(self._any_tokenizer, tokens) if self._any_tokenizer else " ".join(map(str, tokens))

    @cached_property
    def _any_tokenizer(self) -> PreTrainedTokenizerBase | None:
        with suppress(InputError):
            return self.encoder.tokenizer
        return None

    def each_batch_once(self) -> Iterator[Taken]:
        """The evaluated batches, then as much of the first epoch as the run reaches. Random tokens have none."""
        yield from self.evaluation_batches()
        if isinstance(source := self.source, Epochs | Mixture):
            yield from map(source.batch, range(min(self.steps, source.steps_per_epoch)))

    def evaluation_batches(self) -> Iterator[Taken]:
        if rows := self.eval_rows:
            size = self.settings.batch_size // rows.summary.sides // (self.config.train.samples or 1)
            yield from (rows.take(range(first, min(first + size, len(rows)))) for first in range(0, len(rows), size))

    def identity(self) -> Identity:
        config, rows = self.config, self.rows
        data = {
            "rows": f"random, of {config.train.seq_len} tokens" if rows is None else rows.summary.fingerprint,
            "train.batch_size": config.train.batch_size,
            "train.seed": config.train.seed,
            "train.loss": Path(config.train.loss).name,  # a file of the user's may move
            "data.shuffle": config.data.shuffle,
            "data.lengths": config.data.lengths,
            KEEPS_TOGETHER: keeps_together(config),
            "encoding": ENCODING,
            DATE: self.encoder.today.isoformat(),
        }
        if config.data.weights:  # not a key of its own, which an earlier checkpoint would lack and so pass
            data["rows"] = f"{data['rows']}, mixed as {' '.join(map(str, shares_of(config.data.weights)))}"
        revised_in = rows.summary.findings.revised_in if rows else 0
        return replace(identify(self.decoder, config.model.source, self.settings), data=data, revised=revised_in)


def prepare(config: Config, tell: Tell) -> Job:
    config = pinned(config)
    data, train = config.data, config.train
    objective = DelegatedGrpo if config.system.name == "trl" else find_objective(train.loss)
    _check_system(config, objective)
    if objective.pairs:
        _check_pairs(config)
    model, encoder = open_model(config)
    if config.export_mxfp4:
        mxfp4.check_packable(model)
    device = choose_device()
    dtype = compute_dtype(train.dtype, device.type == "cuda")
    check_gpu(device, DTYPES[dtype])
    seq_len = usual_length(config, model)
    asked, config = config, replace(config, train=replace(train, seq_len=seq_len, dtype=dtype))
    decoder = open_before_rows(model, config.settings())
    check_settings(config.settings())
    if config.system.fp8:
        fp8_products.check_available(device)
    if not objective.allows_router_loss and routers.loss_coefficient(decoder.model):
        raise Unsupported(f"train.loss={train.loss} has no balancing loss. Set model.router_loss=0.")

    batches = read_batches(asked, model, encoder, tell)
    source, rows, eval_rows, example = batches.source, batches.rows, batches.eval_rows, None
    questions = None
    if eval_rows and (config.measure.exact_match or config.measure.replies):
        questions = Questions.of_run(asked, model, encoder, eval_rows, decoder)
    if rows:
        first, is_text = rows.take([0]), rows.summary.findings.used_tokenizer
        images = first.images[0] if first.images else ()
        example = encoder.show(first.input_ids[0].tolist(), first.labels[0].tolist(), is_text, images)

    could_pack = packs_faster(decoder.config, device, DTYPES[dtype])
    pack = batches.planned.is_uneven and could_pack if data.pack is None else data.pack
    lr = config.settings().rate(decoder.structure.hidden_size)
    if config.optim.lr is None and config.optim.name == "adamw" and objective.default_lr is not None:
        lr = config.settings().scaled_rate(objective.default_lr)
    if adapted := decoder.adapted:
        sized = replace(config.model, lora_rank=adapted.adapters.rank, lora_alpha=adapted.adapters.alpha)
        config = replace(config, model=sized)
    config = replace(
        config,
        train=replace(config.train, steps=batches.steps, seq_len=max(seq_len, batches.longest)),
        model=replace(config.model, layers=len(decoder.layers)),
        data=replace(data, pack=pack),
        optim=replace(config.optim, lr=lr),
    )
    settings = replace(batches.fitted(config.settings()), dropout=objective.dropout)
    if batches.longest > seq_len or settings.tower or decoder.tower:  # longer rows may need another attention kernel
        decoder = open_decoder(model, settings)
    if config.system.name == "megatrain":
        settings = batches.with_sharing(settings, decoder, could_pack)
    if teacher := open_teacher(config, decoder, encoder, settings, device):
        settings = teacher.budgeted(settings)
    prompts = [each if isinstance(each, PromptRows) else None for each in [rows, *filter(None, [eval_rows])]]
    rewards = Rewards(train.reward, prompts, batches.steps) if train.reward else None
    origin = replace(_origin(config, dtype, rows, encoder), adapters=decoder.adapter_fields, vision=settings.tower)
    tokenizer = None
    if config.exports and origin.has_tokenizer:
        with suppress(InputError):  # a model that trains on ready ids need not have one
            tokenizer = encoder.tokenizer
    return Job(
        config,
        settings,
        objective,
        model,
        decoder,
        device,
        encoder,
        source,
        rows,
        eval_rows,
        example,
        tokenizer,
        origin,
        rewards,
        teacher,
        questions=questions,
    )


def _check_system(config: Config, objective: type[Objective]) -> None:
    if config.model.fold and (config.system.name, config.system.placement) != ("megatrain", "host"):
        raise Unsupported("model.fold works only with system=megatrain and system.placement=host.")
    if config.system.name == "megatrain":
        if config.train.samples and config.parallel.world_size:
            raise Unsupported("A run that samples its rows is one process, so it cannot be used with parallel.ranks.")
        return
    is_timing = config.has_random_tokens and not (config.exports or config.data.eval_path or config.parallel.ranks)
    if config.system.name == "trl" and not (config.train.loss == "grpo" and is_timing):
        raise Unsupported("system=trl only times train.loss=grpo on random tokens, in one process and with no export.")
    if config.system.name.startswith("native") and config.parallel.ranks:
        raise Unsupported("system=native is one process. system=fsdp is PyTorch on several ranks.")
    if config.optim.name != "adamw":
        raise Unsupported(f"Only system=megatrain has optim.name={config.optim.name}. The baselines run AdamW.")
    if config.model.freeze:
        raise Unsupported("Only system=megatrain has model.freeze.")
    if (config.model.lora_rank or config.model.adapter) and not config.system.name.startswith("native"):
        raise Unsupported("Only system=megatrain, native and native_tuned train adapters.")
    if objective.needs_engine:
        raise Unsupported(f"Only system=megatrain has train.loss={config.train.loss}.")


def _check_pairs(config: Config) -> None:
    if not config.data.path:
        raise InputError(f"train.loss={config.train.loss} needs data.path, with pairs of replies.")
    for key, value in dotted(config).items():
        if value and (key.endswith("_column") or key == "measure.exact_match"):
            raise InputError(f"train.loss={config.train.loss} trains on pairs, so it cannot be used with {key}.")


def _origin(config: Config, dtype: str, rows: Rows | None, encoder: Encoder) -> Origin:
    data, findings = config.data, rows.summary.findings if rows else Findings()
    template = read_template(data.template) if data.template else None
    stop_tokens = findings.stop_tokens
    if data.template == CHATML:  # which has been fitted to the tokenizer
        template = encoder.tokenizer.chat_template
        stop_tokens = list(dict.fromkeys([*stop_tokens, encoder.tokenizer.convert_tokens_to_ids(TURN_END)]))
    has_tokenizer = bool(
        config.model.path or data.tokenizer or template or config.model.new_tokens or findings.used_tokenizer
    )
    origin = Origin(dtype, config.model.source, data.tokenizer, template, stop_tokens, has_tokenizer)
    return replace(origin, image_processor=encoder.processor.changes) if encoder.processor else origin
