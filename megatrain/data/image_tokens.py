"""What a run needs to put images into its rows, and where each of them then lies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from megatrain.data.dialect import TemplateFault
from megatrain.data.pictures import Picture
from megatrain.data.processor import Processor, template_of
from megatrain.errors import InputError, Unsupported
from megatrain.model.towers import check_sees_images


class NeedsProcessor(Exception):
    """The rows turn out to have images. They are all encoded again, after `Encoder.use_processor`."""


@dataclass(frozen=True)
class Vision:
    """The processor is loaded only when a row has an image, so that text alone trains as it does on a text model."""

    model: Callable[[], PreTrainedConfig] | None = None
    source: str | None = None  # of the processor
    template_source: str | None = None  # None if the tokenizer's chat template stays
    most_tokens: int | None = None  # of one image
    refusal: str | None = None  # why this run takes no images, whatever its model

    def obstacle(self) -> str | None:
        """Why the model cannot be shown images, if it cannot."""
        if self.model:
            try:
                check_sees_images(self.model())
            except (Unsupported, InputError) as error:  # a tokenizer's folder need not hold a model
                return str(error)
        return None if self.model and self.source else "Images need a processor, from model.path or data.tokenizer."

    def processor(self, tokenizer: PreTrainedTokenizerBase) -> Processor:
        assert self.model and self.source
        return Processor.load(self.source, self.model(), tokenizer, self.most_tokens)

    def template(self) -> Any:
        return template_of(self.template_source) if self.template_source else None


class Expanded(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # of the targets
    stretches: list[tuple[int, int]]  # of the images, without the white space around them


def expand(text: str, spans: list[tuple[int, int]], pictures: Sequence[Picture], processor: Processor) -> Expanded:
    """The text that the processor would tokenize: each of the template's marks gives way to its picture's tokens."""
    first, *pieces = text.split(processor.mark)
    if len(pieces) < len(pictures):
        raise TemplateFault("leaves out an image")
    if len(pieces) > len(pictures):
        raise stray_token(processor.mark)
    expanded, stretches = first, []
    for picture, piece in zip(pictures, pieces, strict=True):
        written, start = processor.written(picture), len(expanded)
        growth = len(written) - len(processor.mark)
        spans = [
            (begin + growth if begin > start else begin, end + growth if end > start else end) for begin, end in spans
        ]
        stretches.append((start + len(written) - len(written.lstrip()), start + len(written.rstrip())))
        expanded += written + piece
    return Expanded(expanded, spans, stretches)


def stray_token(token: str) -> InputError:
    return InputError(f"the row holds {token}, which is this model's token for an image, where it has no image.")
