"""The model's own processor, which decides how many tokens an image becomes and which tensors the tower gets."""

import copy
import hashlib
import importlib
import inspect
import json
import math
from functools import lru_cache
from typing import Any

import numpy as np
import PIL.Image
from torch import Tensor
from transformers import (
    PROCESSOR_MAPPING,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from megatrain.data.pictures import Picture
from megatrain.errors import InputError, MegaTrainError, first_line, notify
from megatrain.model.hub import name_and_revision

_MOST_TILED_EDGE = 4096  # Idefics3 shrinks a larger image again


class Processor:
    """It wraps one of transformers' processors. `changes` are the fields of its image processor that a run has set."""

    def __init__(self, processor: ProcessorMixin, changes: dict[str, Any] | None = None) -> None:
        self._processor, self._images = processor, processor.image_processor
        self.changes = changes or {}
        self.mark: str = processor.image_token  # what a chat template writes for an image
        # Gemma's mark is the token that opens an image.
        self.token: int = processor.tokenizer.convert_tokens_to_ids(
            getattr(processor.tokenizer, "image_token", None) or self.mark
        )
        self._tried = lru_cache(maxsize=4096)(self._try)
        processor.tokenizer(self.mark)  # the first call may change its settings, which no two threads may do at once

    @classmethod
    def load(
        cls, source: str, model: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, most_tokens: int | None = None
    ) -> "Processor":
        """It uses Pillow even where torchvision is installed, so that every machine trains on the same pixels."""
        name, revision = name_and_revision(source)
        try:
            images = image_processor_type(model.model_type).from_pretrained(name, revision=revision)
            processor = _without_video(PROCESSOR_MAPPING[type(model)], _stated(source), images, tokenizer)
        except ImportError as error:
            raise InputError(f"{first_line(error)} The extra megatrain[vision] has what images need.") from error
        except Exception as error:  # each processor fails in its own way
            raise InputError(f"Cannot load the image processor of {source}: {first_line(error)[:300]}") from error
        if changes := _within(processor, most_tokens) if most_tokens else {}:
            processor.image_processor = type(images).from_dict(images.to_dict() | copy.deepcopy(changes))
        made = cls(processor, changes)
        if made.token != model.image_token_id or made.mark not in tokenizer.get_added_vocab():
            raise InputError("The tokenizer does not have this model's image token. Give a data.tokenizer that does.")
        return made

    def digest(self) -> str:
        facts = [type(self._processor).__name__, self._images.to_dict(), _tile_tokens(self._processor)]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).hexdigest()

    def written(self, picture: Picture) -> str:
        """The text that takes the mark's place. It depends only on the picture's size."""
        try:
            if sized := self._sized(picture.width, picture.height):
                return self._processor.replace_image_token(sized, image_idx=0)
            return self._tried(picture.width, picture.height)
        except ValueError as error:
            raise InputError(
                f"the processor refuses the image {picture.name[:300]} of {picture.width:,} by {picture.height:,} "
                f"pixels: {first_line(error)}."
            ).quoting(picture.name[:300]) from error

    def tensors(self, picture: Picture) -> dict[str, Tensor]:
        written, tensors = self._process(picture.decoded())
        if written != self.written(picture):
            raise MegaTrainError(
                f"The processor gives an image of {picture.width:,} by {picture.height:,} pixels other tokens than it "
                "had promised for that size. Resize that image, and please report this."
            )
        return tensors

    def _sized(self, width: int, height: int) -> dict[str, Any] | None:
        """As much of the image processor's result as decides the tokens, if that is known without any pixels."""
        images = self._images
        if hasattr(self._processor, "full_image_sequence"):
            return None if getattr(images, "do_pan_and_scan", False) else {"num_crops": [0]}
        if not images.do_resize:
            return None
        if hasattr(images, "merge_size"):
            return {"image_grid_thw": np.array([[images.get_number_of_image_patches(height, width, {})]])}
        if not hasattr(images, "max_image_size"):
            return None
        edge = images.size["longest_edge"]
        if edge % images.max_image_size["longest_edge"] or edge > _MOST_TILED_EDGE:  # it would count them wrongly
            return None
        _, rows, columns = images.get_number_of_image_patches(height, width, {})
        return {"rows": [[rows]], "cols": [[columns]]}

    def _try(self, width: int, height: int) -> str:
        return self._process(PIL.Image.new("RGB", (width, height)))[0]

    def _process(self, image: PIL.Image.Image) -> tuple[str, dict[str, Tensor]]:
        result = self._processor(
            text=[self.mark], images=[[image]], return_tensors="pt", return_text_replacement_offsets=True
        )
        tensors = {name: result[name] for name in self._images.model_input_names if name in result}
        return result["text_replacement_offsets"][0][0]["replacement"], tensors


def template_of(source: str) -> Any:
    """A processor may have another chat template than its tokenizer. It is None if it has none."""
    return _stated(source).get("chat_template")


def image_processor_type(model_type: str) -> Any:
    """The family's class for Pillow. transformers 5.17 exports some of them only if torchvision is installed."""
    family = "qwen2_vl" if model_type.startswith("qwen") else model_type
    module = importlib.import_module(f"transformers.models.{family}.image_processing_pil_{family}")
    return getattr(module, IMAGE_PROCESSOR_MAPPING_NAMES[family]["pil"])


def _stated(source: str) -> dict[str, Any]:
    name, revision = name_and_revision(source)
    try:
        return ProcessorMixin.get_processor_dict(name, revision=revision)[0]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot read the processor's files of {source}: {first_line(error)[:300]}") from error


def _without_video(kind: type, stated: dict[str, Any], images: Any, tokenizer: PreTrainedTokenizerBase) -> Any:
    """A video processor needs torchvision, and images never reach it."""
    accepted = inspect.signature(kind).parameters
    arguments = {name: value for name, value in stated.items() if name in accepted}
    # Some processors add tokens to their tokenizer.
    arguments |= {"image_processor": images, "tokenizer": copy.deepcopy(tokenizer)}
    if "video_processor" in accepted:
        arguments["video_processor"] = None
    unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(**arguments)


def _tile_tokens(processor: ProcessorMixin) -> int:
    """The tokens of one tile of SmolVLM's, or of one image of Gemma's."""
    return getattr(processor, "image_seq_len", None) or getattr(processor, "image_seq_length", 0)


def _within(processor: ProcessorMixin, most_tokens: int) -> dict[str, Any]:
    """The changes to the image processor that keep an image within so many tokens."""
    images, tile_tokens = processor.image_processor, _tile_tokens(processor)
    if most_tokens < tile_tokens:
        raise InputError(f"data.image_tokens={most_tokens} is too few: this model's images take {tile_tokens} or more.")
    if hasattr(images, "merge_size"):
        most = most_tokens * (images.patch_size * images.merge_size) ** 2
        if most < images.size["longest_edge"]:
            least = min(images.size["shortest_edge"], most)
            return {"size": {"shortest_edge": least, "longest_edge": most}, "min_pixels": least, "max_pixels": most}
    elif getattr(images, "do_image_splitting", False):
        # Several tiles come with one more that shows the whole image.
        edge = max(1, math.isqrt(most_tokens // tile_tokens - 1)) * images.max_image_size["longest_edge"]
        if edge < images.size["longest_edge"]:
            return {"size": {"longest_edge": edge}}
    notify(f"data.image_tokens={most_tokens} does not take effect: this model's processor stays within it already.")
    return {}
