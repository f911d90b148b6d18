"""Which LoRA adapters a run trains: those that its settings ask for, or those of an adapter that PEFT can load."""

import hashlib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedConfig

from megatrain.config.adapter_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter_config
from megatrain.errors import InputError, Unsupported, first_line
from megatrain.model.hub import described, fetch, is_local
from megatrain.model.vocabulary import NewToken
from megatrain.settings import Settings

KEY_PREFIX = "base_model.model."  # of every tensor in PEFT's file
BASE_FINGERPRINT = "megatrain_base"  # in the metadata of that file
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # after a module's name. Despite the name, they replace its rows
ADAPTER_TENSORS = (".lora_A.weight", ".lora_B.weight", TOKEN_ROWS)  # the ends of their names

# Fields of PEFT's configuration that are followed, or that change nothing once the adapter has weights.
_FOLLOWED = """alpha_pattern auto_mapping base_model_name_or_path corda_config ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform lora_alpha
    lora_dropout megatron_core modules_to_save peft_type peft_version qalora_group_size r rank_pattern revision
    runtime_config target_modules target_parameters task_type trainable_token_indices use_rslora""".split()  # noqa: SIM905
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapters:
    """Plain values, since a checkpoint holds them. The fields mean what those of PEFT's `LoraConfig` do."""

    rank: int
    alpha: float
    targets: Sequence[str] = ()  # the ends of names. Without any, all of the layers' linear modules and experts
    dropout: float = 0.0
    use_rslora: bool = False
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    token_rows: dict[str, list[int]] = field(default_factory=dict)  # that train, by the module's name
    source: str | None = None  # the folder or hub name of the adapter that training goes on from
    digest: str | None = None  # of its weights

    @classmethod
    def of(cls, settings: Settings) -> "Adapters | None":
        """None if the whole model trains."""
        rank, alpha, targets = settings.lora_rank, settings.lora_alpha, settings.lora_targets
        if not settings.has_adapters:
            for key in ("lora_alpha", "lora_targets", "export_adapter"):
                if getattr(settings, key):
                    raise InputError(f"{key} needs model.lora_rank.")
            return None
        for key in ("freeze", "fold"):
            if getattr(settings, key):
                raise InputError(f"model.{key} cannot be used with adapters, whose base is frozen as a whole.")
        if not settings.adapter:
            assert rank is not None
            return cls(rank, alpha or 2 * rank, [] if list(targets) == ["all-linear"] else list(targets))
        stored = StoredAdapter(settings.adapter).adapters()
        for key, given, own in (("rank", rank, stored.rank), ("alpha", alpha, stored.alpha), ("targets", targets, ())):
            if given and given != own:
                raise InputError(f"The adapter {settings.adapter} brings its own {key}. Leave out model.lora_{key}.")
        return stored

    def rank_and_alpha(self, name: str) -> tuple[int, float]:
        def find(patterns: dict[str, Any], default: Any) -> Any:
            matched = (key for key in patterns for each in _spellings(name) if re.match(rf"(.*\.)?({key})$", each))
            return patterns.get(next(matched, ""), default)

        return find(self.rank_pattern, self.rank), find(self.alpha_pattern, self.alpha)


class StoredAdapter:
    """A PEFT folder or hub repository. Its tensors go by their keys, without PEFT's prefix."""

    def __init__(self, name: str) -> None:
        self.name = name
        config, self._file = self._require(ADAPTER_CONFIG), self._require(ADAPTER_WEIGHTS)
        self.config = read_adapter_config(config)
        try:
            with safe_open(self._file, "pt") as file:
                self._keys = {key.removeprefix(KEY_PREFIX): key for key in file.keys()}  # noqa: SIM118 (not a dict)
                self.shapes = {name: file.get_slice(key).get_shape() for name, key in self._keys.items()}
                self.base_fingerprint = (file.metadata() or {}).get(BASE_FINGERPRINT)
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read the adapter {name}: {first_line(error)}") from error

    def read(self, name: str) -> Tensor:
        with safe_open(self._file, "pt") as file:
            return file.get_tensor(self._keys[spelled_as(name, self._keys)])

    def adapters(self) -> Adapters:
        """The targets come from the tensors, because PEFT's versions read one configuration in several ways."""
        config = self.config
        self._check_kind()
        with self._file.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        try:
            adapters = Adapters(
                int(config["r"]),
                config["lora_alpha"] + 0,
                self._targets(),
                float(config.get("lora_dropout") or 0),
                bool(config.get("use_rslora")),
                dict(config.get("rank_pattern") or {}),
                dict(config.get("alpha_pattern") or {}),
                self._token_rows(),
                _expanded(self.name),
                digest,
            )
            adapters.rank_and_alpha("")
        except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
            raise InputError(f"The {ADAPTER_CONFIG} of {self.name} is damaged: {first_line(error)}") from error
        if not adapters.targets:
            self._refuse("no LoRA weights")
        return adapters

    def _require(self, file: str) -> Path:
        if not (found := _find(self.name, file)):
            pickled = " Pickled weights (.bin) are never loaded." if file == ADAPTER_WEIGHTS else ""
            raise InputError(f"The adapter {self.name} has no {file}.{pickled}")
        return Path(found)

    def _check_kind(self) -> None:
        config = self.config
        if config.get("peft_type") != "LORA":
            self._refuse(f"peft_type={config.get('peft_type')}")
        for key, value in config.items():
            if key not in _FOLLOWED and value and value != "none":
                self._refuse(f"{key}={value}")
        if (start := config.get("init_lora_weights", True)) not in _STARTS_THAT_KEEP_THE_BASE:
            self._refuse(f"init_lora_weights={start}")
        for name in self.shapes:
            is_whole = any(f".{module}." in f".{name}" for module in config.get("modules_to_save") or [])
            if not (name.endswith(ADAPTER_TENSORS) or is_whole):
                self._refuse(f"the tensor {name}")

    def _targets(self) -> list[str]:
        """The keys do not say which of a module's parameters they adapt, so the configuration does."""
        keys = (name.removesuffix(".lora_A.weight") for name in self.shapes if name.endswith(".lora_A.weight"))
        targets: list[str] = []
        for module in dict.fromkeys(key.replace(".base_layer", "") for key in keys):
            stated = (target.rpartition(".") for target in self.config.get("target_parameters") or [])
            parameters = [
                f"{module}.{attribute}"
                for owner, _, attribute in stated
                if (is_named(module, owner) if owner else module.endswith(".experts"))
            ]
            targets += parameters or [module]
        return sorted(set(targets))

    def _token_rows(self) -> dict[str, list[int]]:
        stated: Any = self.config.get("trainable_token_indices")
        rows = {}
        for module in (name.removesuffix(TOKEN_ROWS) for name in self.shapes if name.endswith(TOKEN_ROWS)):
            own: list[Any] = (
                [stated[end] for end in stated if module.endswith(end)] if isinstance(stated, dict) else [stated]
            )
            [indices] = own
            rows[module] = [int(index) for index in indices]
        return rows

    def _refuse(self, finding: str) -> NoReturn:
        raise Unsupported(
            f"The adapter {self.name} has {finding[:200]}, and only plain LoRA in the layers can go on. "
            "Merge it into its base with PEFT, and train from that model."
        )


def own_tokenizer(adapter: str | None) -> str | None:
    """Where the adapter's tokenizer is, if it has one. That has its added tokens and its chat template."""
    return _expanded(adapter) if adapter and _find(adapter, "tokenizer_config.json") else None


def added_tokens(adapter: str, base: PreTrainedConfig) -> list[NewToken]:
    """The tokens that an adapter trains beyond its base's embedding, which must grow for them."""
    rows = {row for rows in StoredAdapter(adapter).adapters().token_rows.values() for row in rows}
    beyond = sorted(row for row in rows if row >= base.get_text_config().vocab_size)
    if not beyond or not (source := own_tokenizer(adapter)):
        return []
    try:
        named = AutoTokenizer.from_pretrained(source, trust_remote_code=False).added_tokens_decoder
    except Exception as error:  # each kind of tokenizer fails in its own way
        raise InputError(f"Cannot load the tokenizer of {adapter}: {first_line(error)}") from error
    return [NewToken(named[row].content, row, []) for row in beyond if row in named]


def _expanded(adapter: str) -> str:
    return str(Path(adapter).expanduser().resolve()) if is_local(adapter) else adapter


def _find(adapter: str, file: str) -> str | None:
    if is_local(adapter) and not Path(adapter).expanduser().is_dir():
        raise InputError(f"The adapter's folder {adapter} does not exist.")
    try:
        return fetch(_expanded(adapter), file, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the adapter {described(adapter)}: {first_line(error)}") from error


def is_named(name: str, target: str) -> bool:
    """PEFT's rule for a list of targets."""
    return name == target or name.endswith(f".{target}")


def _spellings(name: str) -> list[str]:
    """An adapter may have been made for the text model alone, or for the class that has a tower beside it."""
    within = name.removeprefix("model.").removeprefix("language_model.")
    return [name, f"model.{within}", f"model.language_model.{within}"]


def spelled_as(name: str, known: Collection[str]) -> str:
    return next((each for each in _spellings(name) if each in known), name)
