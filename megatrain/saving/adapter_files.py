"""Writes adapters as a folder that PEFT loads."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from megatrain.config.adapter_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from megatrain.errors import InputError
from megatrain.model.adapters import BASE_FINGERPRINT, KEY_PREFIX, TOKEN_ROWS, is_named
from megatrain.model.decoder import Decoder
from megatrain.model.hub import name_and_revision
from megatrain.model.skeleton import load_config
from megatrain.model.vocabulary import new_tokens
from megatrain.model.weights import StoredWeights
from megatrain.saving.writing import Writer


def adapter_bytes(decoder: Decoder) -> int:
    return 4 * decoder.trained_parameters


def check_adapter_export(decoder: Decoder, source: str | None) -> None:
    """PEFT loads the base as it is published, so an adapter cannot carry any change to it."""
    if not decoder.adapted:
        raise InputError("export_adapter needs a run with adapters, which model.lora_rank asks for.")
    if source is None:
        raise InputError("export_adapter needs model.path. A random start leaves no base to load the adapter on.")
    published = load_config(source).get_text_config()
    for key in ("num_hidden_layers", "rope_parameters"):
        if getattr(published, key, None) != getattr(decoder.config, key, None):
            raise InputError(f"This run changes the model's {key}, which an adapter cannot. Leave out export_adapter.")
    has_bias = getattr(decoder.model.get_output_embeddings(), "bias", None) is not None
    has_norm = any(decoder.model.get_input_embeddings().children())  # which PEFT's module would leave out
    tokens = new_tokens(decoder.config)
    grows = any(not token.is_known for token in tokens)
    if (tokens and has_norm) or (grows and (has_bias or decoder.structure.wiring.learned)):
        raise InputError("In this model, new tokens get rows that an adapter cannot hold. Leave out export_adapter.")


class AdapterFiles:
    """Turns `folder`, which holds a model's files without its weights, into an adapter's."""

    def __init__(self, decoder: Decoder, source: str, folder: Path) -> None:
        assert decoder.adapted
        self._decoder, self._adapted = decoder, decoder.adapted
        base = StoredWeights(decoder, source)
        self._fingerprint = base.fingerprint()
        # Rows of zeros got another start. PEFT would load the zeros, so the adapter holds those rows too.
        self._restarted = base.restarted_rows()
        trained = {rows.name: rows.tokens for rows in self._adapted.token_rows}
        self._tokens = {
            name: list(dict.fromkeys([*trained.get(name, []), *self._restarted.get(name, {})]))
            for name in trained | self._restarted
        }
        (folder / "config.json").unlink()
        (folder / ADAPTER_CONFIG).write_text(json.dumps(self._config(source), indent=2) + "\n")
        card = (folder / "README.md").read_text(encoding="utf-8")
        (folder / "README.md").write_text(card.replace("library_name: transformers", "library_name: peft"), "utf-8")

    def write(self, folder: Path, weights: Iterable[tuple[str, Tensor]]) -> None:
        own = {entry.names[0] for entry in (*self._adapted.entries, *self._adapted.whole)}
        tensors = {name: tensor.to("cpu", torch.float32).contiguous() for name, tensor in weights if name in own}
        for name, restarted in self._restarted.items():
            trained = list(tensors.get(name + TOKEN_ROWS, ()))
            others = [restarted[token] for token in self._tokens[name][len(trained) :]]
            tensors[name + TOKEN_ROWS] = torch.stack([*trained, *others])
        metadata = {"format": "pt", BASE_FINGERPRINT: self._fingerprint}
        with Writer(metadata) as writer:
            writer.write(folder / ADAPTER_WEIGHTS, {KEY_PREFIX + name: tensor for name, tensor in tensors.items()})

    def _config(self, source: str) -> dict[str, Any]:
        """Only the fields in use, so that older releases of PEFT and other tools read it too."""
        adapters, low_ranks = self._adapted.adapters, self._adapted.low_ranks
        modules = [each for each in low_ranks if not each.base.is_grouped]
        stacks = [each for each in low_ranks if each.base.is_grouped]
        base, revision = name_and_revision(source)
        optional = {
            "revision": revision,
            "target_parameters": self._shortest([each.name for each in stacks]),
            "modules_to_save": self._whole_modules(),
            "trainable_token_indices": self._tokens,
            "use_rslora": adapters.use_rslora,
            "rank_pattern": adapters.rank_pattern,
            "alpha_pattern": adapters.alpha_pattern,
        }
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": adapters.rank,
            "lora_alpha": int(adapters.alpha) if adapters.alpha == int(adapters.alpha) else adapters.alpha,
            "lora_dropout": adapters.dropout,
            "bias": "none",
            "fan_in_fan_out": any(isinstance(each.base.owners[0][0], Conv1D) for each in modules),
            "inference_mode": True,
            "target_modules": self._shortest([each.name for each in modules]),
            **{key: value for key, value in optional.items() if value},
        }

    def _whole_modules(self) -> list[str]:
        """The outermost modules in which every parameter trains as it is. PEFT cannot wrap a list of modules."""
        whole, found = {entry.placeholder for entry in self._adapted.whole}, list[str]()
        for name, module in self._decoder.model.named_modules() if whole else ():
            own, is_inside = set(module.parameters()), any(name.startswith(f"{outer}.") for outer in found)
            if own and own <= whole and not is_inside and not isinstance(module, nn.ModuleList):
                found.append(name)
        return found

    def _shortest(self, names: list[str]) -> list[str]:
        """The shortest ends of these names that name nothing else.

        In a mixture, PEFT takes a bare `up_proj` for the experts', so there an end has at least two parts.
        """
        decoder = self._decoder
        model, wanted = decoder.model, set(names)
        others = {name.replace(".base_layer", "") for name, _ in model.named_modules()} | set(model.state_dict())
        others -= wanted
        has_towers = decoder.given_config.get_text_config() is not decoder.given_config  # which may not be built here
        for parts in () if has_towers else range(2 if decoder.has_experts else 1, 4):
            ends = {".".join(name.split(".")[-parts:]) for name in names}
            if not any(is_named(other, end) for other in others for end in ends):
                return sorted(ends)
        return sorted(names)
