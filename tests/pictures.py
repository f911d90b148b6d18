"""Draws pictures, and saves tiny models with processors whose files are laid out as their publishers' are."""

import io
import json
from contextlib import suppress
from functools import cache
from types import SimpleNamespace

import numpy as np
import PIL.Image
import torch
from transformers import (
    PROCESSOR_MAPPING,
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    TokenizersBackend,
)

from megatrain.data.processor import image_processor_type
from megatrain.data.tokenizer import load_tokenizer
from tests.data.loading import real_templates
from tests.model.towers import seeing_config

IMAGE = {"type": "image"}

_TILED = {"size": {"longest_edge": 24}, "max_image_size": {"longest_edge": 8}}
_GRID = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2, "min_pixels": 32, "max_pixels": 256}
_TILE_MARKS = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|im_start|>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
]
_QWEN_MARKS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "<|im_start|>", "<|im_end|>"]
_GEMMA_MARKS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
# For each family: its template among TRL's, its image processor's fields, and its processor's.
FAMILIES = {
    "idefics3": ("smolvlm", {"image_processor_type": "Idefics3ImageProcessor", **_TILED}, {"image_seq_len": 4}),
    "smolvlm": ("smolvlm_v2", {"image_processor_type": "SmolVLMImageProcessor", **_TILED}, {"image_seq_len": 4}),
    "qwen2_vl": ("qwen2_5_vl", _GRID, {}),
    "qwen2_5_vl": ("qwen2_5_vl", _GRID, {}),
    "qwen3_vl": ("qwen3_vl", _GRID, {}),
    "qwen3_vl_moe": ("qwen3_vl", _GRID, {}),
    "qwen3_5": ("qwen3_5_nothink", _GRID, {}),
    "qwen3_5_moe": ("qwen3_5_think", _GRID, {}),
    "gemma3": (
        "gemma3",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 8, "width": 8}},
        {"image_seq_length": 4},
    ),
}


def drawn(number, size=(20, 12)):
    return PIL.Image.fromarray(np.random.default_rng(number).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def file_bytes(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def text(words):
    return {"type": "text", "text": words}


def chat(*contents):
    """The user's and the assistant's turns by turns."""
    return [{"role": ("user", "assistant")[turn % 2], "content": content} for turn, content in enumerate(contents)]


def saved_processor(folder, family):
    """All of a model's folder but its weights. Only the processor has the chat template."""
    template, image_fields, fields = FAMILIES[family]
    config, tokenizer = seeing_config(family), _tokenizer(family)
    ids = tokenizer.convert_tokens_to_ids
    config.image_token_id = ids(tokenizer.extra_special_tokens[0])
    if family.startswith("qwen"):
        config.video_token_id, config.vision_start_token_id, config.vision_end_token_id = ids(_QWEN_MARKS[1:4])
    config.get_text_config().vocab_size = len(tokenizer)
    config.get_text_config().max_position_embeddings = 1024
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    files = {
        "preprocessor_config.json": image_fields,
        "processor_config.json": fields,
        "chat_template.json": {"chat_template": real_templates()[template].read_text()},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def saved_model_with_processor(folder, family):
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(saved_processor(folder, family))
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # Gemma's projector starts at zero
            parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder


def plain_processor(folder):
    """transformers' own. Without torchvision, it loads no video processor, and 5.17 not every image processor."""
    with suppress(ImportError, ValueError):
        return AutoProcessor.from_pretrained(folder, backend="pil")
    config = AutoConfig.from_pretrained(folder)
    kind = PROCESSOR_MAPPING[type(config)]
    parts = [image_processor_type(config.model_type).from_pretrained(folder), AutoTokenizer.from_pretrained(folder)]
    parts += [SimpleNamespace(num_frames=None, fps=None)] if "video_processor" in kind.get_attributes() else []
    unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    stated, _ = kind.get_processor_dict(folder)
    return unchecked(*parts, **{name: value for name, value in stated.items() if name != "image_processor"})


def plain_inputs(processor, messages):
    """Each image part holds its image or its path."""
    messages = [
        {**turn, "content": [text(turn["content"])]} if isinstance(turn["content"], str) else turn for turn in messages
    ]
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")


@cache
def _tokenizer(family):
    """Bytes. Gemma's also joins line ends, as the real one does around an image."""
    rules = json.loads(load_tokenizer(None).backend_tokenizer.to_str())
    if family == "gemma3":
        rules["model"]["vocab"] |= {"ĊĊ": 257, "ĊĊĊ": 258}
        rules["model"]["merges"] = [["Ċ", "Ċ"], ["ĊĊ", "Ċ"]]
        marks = {"extra_special_tokens": [*_GEMMA_MARKS.values(), "<start_of_turn>", "<end_of_turn>"], **_GEMMA_MARKS}
        marks["bos_token"] = "<bos>"
    else:
        marks = {"extra_special_tokens": _QWEN_MARKS if family.startswith("qwen") else _TILE_MARKS}
    backend = type(load_tokenizer(None).backend_tokenizer).from_str(json.dumps(rules))
    return TokenizersBackend(tokenizer_object=backend, eos_token="<|endoftext|>", pad_token="<|endoftext|>", **marks)
