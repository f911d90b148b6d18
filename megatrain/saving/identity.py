"""What must stay the same for a resumed run to continue the one that saved: its model, batches and optimizer."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from megatrain.errors import InputError, listed
from megatrain.model.decoder import Decoder
from megatrain.model.vocabulary import new_tokens
from megatrain.model.weights import open_base
from megatrain.saving.checkpoint import Manifest
from megatrain.settings import Settings

DATE = "template date"  # in a manifest's `data`

_CONFIG = "config."
# Fields of a model's config that do not change what it computes, or that a resumed run may set anew.
_FREE = (
    *("_name_or_path", "architectures", "transformers_version", "dtype", "use_cache", "initializer_range"),
    *("bos_token_id", "eos_token_id", "output_router_logits", "router_aux_loss_coef"),
)


@dataclass(frozen=True)
class Identity:
    config: PreTrainedConfig
    model: dict[str, Any]
    optimizer: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    revised: int = 0  # the encoding in which such rows last changed, or 0 if they never did

    def check(self, checkpoint: Path, manifest: Manifest) -> str | None:
        """Refuse a checkpoint of another model, data or optimizer. Returns a warning, if there is one."""
        model, data, optimizer, warning = manifest.model, manifest.data, manifest.optimizer, None
        is_older = "rows" in data and data.get("encoding", 1) < self.revised
        if is_older and data["rows"] != self.data["rows"]:
            data = {**data, "rows": self.data["rows"]}
            warning = (
                f"{checkpoint} was saved by an earlier release, which encoded such rows differently and often wrongly. "
                "The run goes on with the rows as they are encoded now, so it cannot check that the data is the same."
            )
        for ours, theirs, what in (
            (self.model, model, "another model"),
            (self.data, data, "other data"),
            (self.optimizer, optimizer, "another optimizer"),
        ):
            # A field that only one side has comes from another version of MegaTrain or of transformers.
            keys = [key for key in theirs if key in ours and key not in (DATE, "encoding") and theirs[key] != ours[key]]
            if keys:
                differences = listed(f"{key} was {theirs[key]}, not {ours[key]}" for key in keys)
                raise InputError(f"{checkpoint} belongs to {what} ({differences}). Use another checkpoint.dir.")
        return warning


def identify(decoder: Decoder, weights: str | None, settings: Settings) -> Identity:
    """The identity of a run, apart from its data, which only the caller knows."""
    frozen = sorted(entry.names[0] for unit in decoder.units for entry in unit.entries if entry.frozen)
    digest = hashlib.sha256(" ".join(frozen).encode()).hexdigest()[:8]
    optimizer = {
        "optim.name": settings.optimizer,
        "system.moments": settings.moments,
        "model.freeze": f"{len(frozen):,} tensors ({digest})" if frozen else "nothing",
        **({"model.vision": settings.tower} if settings.tower else {}),
    }
    return Identity(decoder.given_config, describe_model(decoder, weights, settings.seed), optimizer)


def _describe_adapters(decoder: Decoder) -> str:
    if not (adapted := decoder.adapted):
        return "none"
    adapters = adapted.adapters
    scales = [(each.name, adapters.rank_and_alpha(each.name)[1] * 1.0) for each in adapted.low_ranks]
    rest = [scales, adapters.use_rslora, [each.tokens for each in adapted.token_rows], adapters.digest]
    digest = hashlib.sha256(json.dumps(rest).encode()).hexdigest()[:8]
    return f"of rank {adapters.rank} and alpha {adapters.alpha:g} on {len(scales):,} weights ({digest})"


def describe_model(decoder: Decoder, weights: str | None, seed: int) -> dict[str, Any]:
    fields = json.loads(decoder.config.to_json_string(use_diff=False))
    return {
        "adapters": _describe_adapters(decoder),
        "type": decoder.config.model_type,
        "layers": len(decoder.layers),
        "parameters": decoder.parameters,
        "hidden size": decoder.size().hidden,
        "new tokens": [token.text for token in new_tokens(decoder.config)],
        "starting weights": open_base(decoder, weights, seed).fingerprint(),
        **{f"{_CONFIG}{key}": value for key, value in fields.items() if key not in _FREE},
    }
