"""Everything in an export but the weights.

The source's files are copied as they are, and its config is changed only where the run changed the model. Written anew,
they would take this version of transformers' form, which the version that the source was saved for may misread.
"""

import copy
import fnmatch
import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import model_info, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import disable_progress_bars
from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from megatrain.config.adapter_folder import ADAPTER_CONFIG
from megatrain.errors import InputError, first_line, listed, notify
from megatrain.model import fp8, mxfp4
from megatrain.model.decoder import Decoder
from megatrain.model.hub import fetch, is_local, name_and_revision
from megatrain.model.skeleton import load_config, without_quantization
from megatrain.model.vocabulary import forget_new_tokens, new_tokens
from megatrain.saving.added_tokens import write_added_tokens
from megatrain.saving.card import write_card

_CONFIG, _GENERATION, _TOKENIZER, _TEMPLATE = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
_PROCESSOR, _IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"
_TEMPLATES = "additional_chat_templates"
_WEIGHT_ENDINGS = "safetensors bin pt pth ckpt pkl h5 msgpack ot onnx onnx_data gguf tflite npz index.json".split()  # noqa: SIM905
_OF_QUANTIZATION = ("*quant*config.json", "recipe.yaml")
_NOT_SIDE_FILES = [".*", "*.megatrain", *_OF_QUANTIZATION, *(f"*.{ending}" for ending in _WEIGHT_ENDINGS)]
_OF_TOKENIZER = ("*token*", "vocab*", "merges*", "*.model", "*.spm", "tekken*", "*chat_template*")
_MOST_SIDE_FILE_BYTES = 2**28  # anything larger is weights or data


def write_model_files(
    folder: Path,
    decoder: Decoder,
    source: str | None,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    tokenizer_source: str | None = None,
    template: str | None = None,
    stop_tokens: list[int] | None = None,
    image_processor: dict[str, Any] | None = None,
    as_mxfp4: bool = False,
) -> None:
    """`tokenizer_source` replaces the source's tokenizer, and `template` its chat template.

    `image_processor` has the fields that a run with images has set there.
    """
    if source:
        _copy(source, folder, tokenizer=False if tokenizer_source else None)
    replacing = None
    if tokenizer_source:
        replacing = tokenizer or _load_tokenizer(tokenizer_source)
        _check_vocabulary(replacing, tokenizer_source, decoder.vocabulary, source)
        _copy(tokenizer_source, folder, tokenizer=True)
    elif tokenizer is not None and not source:
        tokenizer.save_pretrained(folder)
    if image_processor is not None:
        _write_processor(folder, source or tokenizer_source, image_processor)
    if template is not None:
        _replace_template(folder, template)
    write_card(folder, source)

    original = load_config(source) if source else None
    config = copy.deepcopy(decoder.model.config)
    config.architectures = [type(decoder.model).__name__]
    if original is not None and original.get_text_config() is not original:  # the export keeps the towers
        config = without_quantization(decoder.given_config)
        config.dtype = config.get_text_config().dtype = decoder.dtype
    forget_new_tokens(config)
    text = config.get_text_config()
    if getattr(text, "output_router_logits", False):  # transformers cannot generate with it, so a run never adds it
        text.output_router_logits = original is not None and original.get_text_config().output_router_logits
    if as_mxfp4:
        config.quantization_config = mxfp4.QUANTIZATION
    if replacing is not None:
        # Qwen4's layers end their n-grams at this token, so another one would change what the model computes.
        is_read = any(vars(module).get("eos_token_id") is not None for module in decoder.model.modules())
        for part in (config, text):
            changes = _special_ids(vars(part), replacing)
            vars(part).update({key: ids for key, ids in changes.items() if not (is_read and key == "eos_token_id")})
    if original is not None:
        _write(folder / _CONFIG, _changed_config(_read(folder / _CONFIG), original, config))
    else:
        if tokenizer is not None:  # a shape knows no tokens, and generating has to stop somewhere
            config.eos_token_id = tokenizer.eos_token_id
        config.save_pretrained(folder)
    _write_generation(folder / _GENERATION, config, stop_tokens or [], source, replacing)
    if tokens := new_tokens(decoder.config):
        write_added_tokens(folder, tokens)


def describes_the_model(name: str) -> bool:
    """Whether a wrong file of this name would make the weights unusable."""
    return name in (_CONFIG, ADAPTER_CONFIG, _PROCESSOR, _IMAGE_PROCESSOR) or _matches(name, _OF_TOKENIZER)


def _load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    try:
        repository, revision = name_and_revision(name)
        return AutoTokenizer.from_pretrained(repository, revision=revision, trust_remote_code=False)
    except Exception as error:  # each kind of tokenizer fails in its own way
        raise InputError(f"Cannot load the tokenizer of {name}: {first_line(error)}") from error


def _check_vocabulary(tokenizer: PreTrainedTokenizerBase, name: str, rows: int, source: str | None) -> None:
    """Some models are published with tokens beyond their embedding. An export may keep those, but add none."""
    beyond = {token for token, number in tokenizer.get_vocab().items() if number >= rows}
    if beyond and source:
        with suppress(InputError):
            beyond -= {token for token, number in _load_tokenizer(source).get_vocab().items() if number >= rows}
    if beyond:
        raise InputError(
            f"The tokenizer of {name} has tokens beyond the {rows:,} rows of the model's embedding "
            f"({listed(sorted(beyond), 3)}), so the saved model would fail on them. Give a data.tokenizer that fits, "
            "or resize the model's embedding first."
        )


def _special_ids(fields: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """The changes that make a config's ids those of another tokenizer. One that is special there too stays valid."""
    changes: dict[str, Any] = {}
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        if (stated := fields.get(key)) is None:
            continue
        own, ids = getattr(tokenizer, key), stated if isinstance(stated, list) else [stated]
        valid = [number for number in ids if number == own or number in tokenizer.added_tokens_decoder]
        if key == "eos_token_id" and isinstance(stated, list):
            changes[key] = valid if own is None or own in valid else [own, *valid]
        else:
            changes[key] = next(iter(valid), None) if own is None else own
    return changes


def _fetch(source: str, expected: tuple[str, ...]) -> Path:
    """The folder of a hub repository's side files. Offline, it says which of the `expected` the cache lacks."""
    repository, revision = name_and_revision(source)
    try:
        # Without the hub, a download would return a part in silence.
        files = model_info(repository, revision=revision).siblings or []
        with disable_progress_bars():
            if any(file.rfilename.startswith(f"{_TEMPLATES}/") for file in files):
                snapshot_download(repository, revision=revision, allow_patterns=f"{_TEMPLATES}/*.jinja")
            return Path(snapshot_download(repository, revision=revision, ignore_patterns=[*_NOT_SIDE_FILES, "*/*"]))
    except Exception as error:  # of the hub or the network
        cached = {name: try_to_load_from_cache(repository, name, revision=revision) for name in expected}
        if not isinstance(first := cached[expected[0]], str):
            raise InputError(f"Cannot fetch the files of {source} for the export: {first_line(error)}") from error
    # A file that the hub is known not to have is marked so in the cache, and is not None.
    if missing := [name for name in expected if cached[name] is None]:
        notify(
            f"The hub cannot be reached, so the export lacks the files of {source} that are not in the cache. "
            f"If it has them, those include {listed(missing)}. Run once online to fetch them."
        )
    return Path(first).parent


def _copy(source: str, folder: Path, tokenizer: bool | None) -> None:
    """Copy the source's side files: the tokenizer's if `tokenizer` is true, the others if false, and all if None."""
    usual = (_CONFIG, _TOKENIZER, _TEMPLATE, _GENERATION, "README.md", "LICENSE")
    expected = tuple(name for name in usual if tokenizer in (None, _matches(name, _OF_TOKENIZER)))
    root = Path(source) if is_local(source) else _fetch(source, expected)
    for file in [*root.iterdir(), *(root / _TEMPLATES).glob("*.jinja")]:
        name = file.relative_to(root).as_posix()
        is_side_file = file.is_file() and not _matches(name, _NOT_SIDE_FILES)
        if (
            is_side_file
            and file.stat().st_size <= _MOST_SIDE_FILE_BYTES
            and tokenizer in (None, _matches(name, _OF_TOKENIZER))
        ):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, folder / name)


def _matches(name: str, patterns: Any) -> bool:
    return any(fnmatch.fnmatch(name.lower(), pattern) for pattern in patterns)


def _write_processor(folder: Path, source: str | None, changes: dict[str, Any]) -> None:
    """Newer models keep the image processor's fields inside the processor's file, and older ones in their own."""
    for name in (_PROCESSOR, _IMAGE_PROCESSOR):
        path = folder / name
        if source and not path.exists() and (found := fetch(source, name, _raise_exceptions_for_missing_entries=False)):
            shutil.copyfile(found, path)  # a shape takes them from its tokenizer's folder
        if changes and path.exists():
            fields = _read(path)
            (fields if name == _IMAGE_PROCESSOR else fields.get("image_processor", {})).update(changes)
            _write(path, fields)


def _replace_template(folder: Path, template: str) -> None:
    """Older versions of transformers, and other tools, read it from the JSON files."""
    shutil.rmtree(folder / _TEMPLATES, ignore_errors=True)
    (folder / _TEMPLATE).write_text(template, encoding="utf-8")
    for path in filter(Path.exists, (folder / _TOKENIZER, folder / "chat_template.json")):
        _write(path, {**_read(path), "chat_template": template})
    if (path := folder / _PROCESSOR).exists() and "chat_template" in (fields := _read(path)):
        _write(path, {**fields, "chat_template": template})


def _changed_config(stored: dict[str, Any], original: PreTrainedConfig, trained: PreTrainedConfig) -> dict[str, Any]:
    """`stored` is the file that `original` was read from."""
    before, after = (json.loads(config.to_json_string(use_diff=False)) for config in (original, trained))
    changes = {key: value for key, value in after.items() if value != before.get(key) and not key.startswith("_")}
    for key in changes.keys() & original.sub_configs.keys():
        inner = stored.get(key, stored)  # older files have the text model's fields among the others
        changes[key] = _changed_config(inner, getattr(original, key), getattr(trained, key))
        if key not in stored:
            changes |= changes.pop(key)
    if "dtype" in changes and "dtype" not in stored:
        changes["torch_dtype"] = changes.pop("dtype")
    if "rope_parameters" in changes and "rope_parameters" not in stored:
        rope = changes.pop("rope_parameters")
        scaling = dict(rope.get("full_attention") or rope)
        changes["rotary_emb_base" if "rotary_emb_base" in stored else "rope_theta"] = scaling.pop("rope_theta")
        scaling.pop("partial_rotary_factor", None)
        if "type" in scaling:  # the name that `rope_type` had first
            scaling["type"] = scaling["rope_type"]
        changes["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
    return {key: value for key, value in stored.items() if key in after or key not in fp8.STATED_IN} | changes


def _write_generation(
    path: Path,
    config: PreTrainedConfig,
    stop_tokens: list[int],
    source: str | None,
    replacing: PreTrainedTokenizerBase | None,
) -> None:
    """Generating must stop at every token that ends a reply in the rows."""
    try:
        fields = _read(path) if path.exists() else GenerationConfig.from_model_config(config).to_diff_dict()
        if replacing is not None:
            fields |= _special_ids(fields, replacing)
        known = fields.get("eos_token_id", getattr(config.get_text_config(), "eos_token_id", None))
        known = known if isinstance(known, list) else [] if known is None else [known]
        if added := [token for token in stop_tokens if token not in known]:
            fields["eos_token_id"] = known + added
            fields.pop("_from_model_config", None)  # or transformers would take the config's token again
        GenerationConfig.from_dict(dict(fields))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"The export would not load, because of the generation settings of {source}: {first_line(error)} "
            f"Correct its {_GENERATION}."
        ) from error
    _write(path, fields)


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _write(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
