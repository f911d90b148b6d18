"""Resolves and checks what a caller gives the engine, before any work is done with it."""

import copy
import os
import warnings
from dataclasses import replace

from transformers import PreTrainedConfig

from megatrain.batch import Batch, check_vocabulary
from megatrain.config.adapter_folder import base_of, is_adapter
from megatrain.errors import InputError, SettingWarning
from megatrain.model.adapters import added_tokens
from megatrain.model.decoder import Decoder
from megatrain.model.skeleton import load_config
from megatrain.model.vocabulary import add_tokens, new_tokens
from megatrain.settings import Settings
from megatrain.system import KL


def resolved(
    model: str | os.PathLike[str] | PreTrainedConfig, weights: str | os.PathLike[str] | None, settings: Settings
) -> tuple[PreTrainedConfig, str | None, Settings]:
    """The configuration, and where its weights are. An adapter's folder stands for its base with that adapter."""
    if settings.vision != Settings.vision and not settings.tower:
        warnings.warn(
            f"model.vision={settings.vision} has no effect on rows without images.", SettingWarning, stacklevel=3
        )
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
    if isinstance(loss, KL) and batch.images:
        raise InputError("loss=KL() takes no images, since the teacher would not see them.")
    if not isinstance(loss, KL | None) and not callable(loss):
        raise InputError("loss must be a function of some rows' numbers and their log-probabilities.")
    if callable(loss) and batch.weights is not None:
        raise InputError("A batch with weights has its loss already. Give either weights or loss.")


def check_batch(batch: Batch, settings: Settings, decoder: Decoder, needs_target: bool) -> None:
    if needs_target and not batch.targets:
        raise InputError("The batch has no target to learn from.")
    if batch.size > settings.batch_size or max(batch.lengths, default=0) > settings.seq_len:
        raise InputError(
            f"The batch has {len(batch.lengths)} rows of up to {max(batch.lengths)} tokens, but the engine was "
            f"planned for batch_size={settings.batch_size} and seq_len={settings.seq_len}."
        )
    for input_ids, labels in zip(batch.input_ids, batch.labels, strict=True):
        check_vocabulary(input_ids, labels, decoder.vocabulary)
    if decoder.tower:
        _check_images(batch, decoder.tower.image_token)
    elif batch.images:
        raise InputError("The batch has images, but the engine was planned without any. Set image_share in Settings.")


def _check_images(batch: Batch, image_token: int) -> None:
    for row, (input_ids, labels) in enumerate(zip(batch.input_ids, batch.labels, strict=True)):
        is_image = input_ids == image_token
        counts = [is_image[image.start : image.stop].sum() for image in (batch.images[row] if batch.images else [])]
        if sum(counts) != is_image.sum() or not all(counts):
            raise InputError(f"The image tokens of row {row + 1} do not lie where its images do.")
        if (labels[1:] == image_token).any():
            raise InputError(f"Row {row + 1} has an image token as a target. Give it the label -100.")
