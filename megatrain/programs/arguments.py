"""Resolves and checks what a caller gives the engine, before any work is done with it."""

import copy
import os
from dataclasses import replace

from transformers import PreTrainedConfig

from megatrain.batch import Batch, check_vocabulary
from megatrain.config.adapter_folder import base_of, is_adapter
from megatrain.errors import InputError
from megatrain.model.adapters import added_tokens
from megatrain.model.skeleton import load_config
from megatrain.model.vocabulary import add_tokens, new_tokens
from megatrain.settings import Settings
from megatrain.system import KL


def resolved(
    model: str | os.PathLike[str] | PreTrainedConfig, weights: str | os.PathLike[str] | None, settings: Settings
) -> tuple[PreTrainedConfig, str | None, Settings]:
    """The configuration, and where its weights are. An adapter's folder stands for its base with that adapter."""
    if isinstance(model, str | os.PathLike) and is_adapter(folder := os.fspath(model)):
        model, settings = weights or base_of(folder, settings.adapter), replace(settings, adapter=folder)
    if isinstance(model, str | os.PathLike):
        model, weights = load_config(model), weights or model
    if settings.adapter and not new_tokens(model) and (tokens := added_tokens(settings.adapter, model)):
        add_tokens(model := copy.deepcopy(model), tokens)
    return model, None if weights is None else os.fspath(weights), settings


def check_loss(loss: object, batch: Batch, has_teacher: bool) -> None:
    if isinstance(loss, KL) and not has_teacher:
        raise InputError("loss=KL() needs an engine that was made with teacher=.")
    if not isinstance(loss, KL | None) and not callable(loss):
        raise InputError("loss must be a function of some rows' numbers and their log-probabilities.")
    if callable(loss) and batch.weights is not None:
        raise InputError("A batch with weights has its loss already. Give either weights or loss.")


def check_batch(batch: Batch, settings: Settings, vocabulary: int, needs_target: bool) -> None:
    if needs_target and not batch.targets:
        raise InputError("The batch has no target to learn from.")
    if batch.size > settings.batch_size or max(batch.lengths, default=0) > settings.seq_len:
        raise InputError(
            f"The batch has {len(batch.lengths)} rows of up to {max(batch.lengths)} tokens, but the engine was "
            f"planned for batch_size={settings.batch_size} and seq_len={settings.seq_len}."
        )
    for input_ids, labels in zip(batch.input_ids, batch.labels, strict=True):
        check_vocabulary(input_ids, labels, vocabulary)
