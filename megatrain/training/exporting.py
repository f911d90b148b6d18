"""`task=export`: a kept checkpoint as a Hugging Face folder, a tensor at a time and without a GPU."""

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatrain.config.schema import Config
from megatrain.data.locations import CHATML
from megatrain.data.tokenizer import load_tokenizer, read_template
from megatrain.errors import InputError, telling_notices
from megatrain.hardware.devices import DTYPES
from megatrain.model import mxfp4
from megatrain.model.adapters import Adapters
from megatrain.model.decoder import Decoder
from megatrain.model.hub import is_local, name_and_revision
from megatrain.model.skeleton import load_config
from megatrain.model.vocabulary import new_tokens
from megatrain.saving.checkpoint import Checkpoint
from megatrain.saving.checkpoints import find
from megatrain.saving.export import Origin, export_model, saved_weights
from megatrain.saving.identity import Identity, describe_model
from megatrain.training.job import prepare
from megatrain.training.opening import open_model


def export_checkpoint(config: Config) -> None:
    assert config.checkpoint.dir and config.export_dir
    checkpoint = find(Path(config.checkpoint.dir).expanduser(), config.checkpoint.step)
    manifest = checkpoint.manifest
    if checkpoint.notes.diverged and config.checkpoint.step is None:
        raise InputError(f"The run had diverged by {checkpoint.path}. Name the step to export as checkpoint.step.")
    decoder, origin = _as_saved(checkpoint, config) if manifest.origin else _as_given(config)
    if config.export_mxfp4:
        mxfp4.check_packable(decoder.given_config)
    described = describe_model(decoder, origin.weights, 0)
    if origin.weights is None and str(manifest.model.get("starting weights")).startswith("random"):
        del described["starting weights"]  # the export holds none of the random start, so its seed is irrelevant
    Identity(decoder.given_config, described).check(checkpoint.path, manifest)
    checkpoint.verify()

    tokenizer = None
    if origin.has_tokenizer:
        with suppress(InputError):  # a model that trains on ready ids need not have one
            tokenizer = load_tokenizer(origin.tokenizer or origin.weights, origin.template)
    with telling_notices(lambda notice: print(f"warning: {notice}", file=sys.stderr)):
        weights = saved_weights(checkpoint, decoder, origin.weights, frozen=not config.export_adapter)
        export_model(config.export_dir, decoder, origin, weights, tokenizer, config.export_mxfp4, config.export_adapter)
    print(f"Exported step {manifest.step:,} in {origin.dtype}: {config.export_dir}")


def _as_saved(checkpoint: Checkpoint, config: Config) -> tuple[Decoder, Origin]:
    """What the command names takes the place of what was saved, as after a folder has moved."""
    assert checkpoint.manifest.origin
    given: dict[str, Any] = {
        "dtype": config.train.dtype,
        "weights": config.model.source,
        "tokenizer": config.data.tokenizer,
        "template": config.data.template and read_template(config.data.template),
    }
    saved = Origin(**checkpoint.manifest.origin)
    if saved.weights and given["weights"] == name_and_revision(saved.weights)[0]:
        del given["weights"]  # the run's own commit stays
    if config.data.template == CHATML and not (saved.template or "").endswith(given.pop("template")):
        raise InputError(f"{checkpoint.path} was not trained with data.template={CHATML}. Leave that out.")
    origin = replace(saved, **{key: value for key, value in given.items() if value})
    for key, name in (("model.path", origin.weights), ("data.tokenizer", origin.tokenizer)):
        if name and is_local(name) and not Path(name).exists():
            raise InputError(f"The export needs the files of {name}, which is gone. Give its new place as {key}.")
    is_named = config.model.name != "tiny" and not config.model.path
    model = open_model(config)[0] if is_named else load_config(checkpoint.path)
    if (asked := config.model.new_tokens) and not {*asked} <= {token.text for token in new_tokens(model)}:
        raise InputError(f"{checkpoint.path} was not trained with these model.new_tokens. Leave them out.")
    adapters = Adapters(**origin.adapters) if origin.adapters else None
    return Decoder(model, DTYPES[origin.dtype], adapters=adapters, vision=origin.vision), origin


def _as_given(config: Config) -> tuple[Decoder, Origin]:
    """A checkpoint of format 1 does not say where it came from, so the command must be the run's own."""
    job = prepare(config, lambda warning=None, **_: warning and print(f"warning: {warning}", file=sys.stderr))
    return job.decoder, job.origin
