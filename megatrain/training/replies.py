"""Between generated tokens and text, and the questions that an evaluation asks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from megatrain.config.schema import Config
from megatrain.data.encoding import Encoder
from megatrain.data.findings import Findings
from megatrain.data.prompt_rows import PromptRows
from megatrain.data.rows import Rows
from megatrain.errors import InputError
from megatrain.model.decoder import Decoder
from megatrain.model.hub import name_and_revision
from megatrain.model.positions import tabled_positions
from megatrain.model.seeds import seed_at
from megatrain.programs.generating.request import Progress
from megatrain.settings import MOST_ROW_TOKENS
from megatrain.system import Reply
from megatrain.training.answers import same_answer, split_question
from megatrain.training.batches import check_askable, open_splits

_SHOWN_WITH_EXACT_MATCH = 3
_SHOWN_OF_PROMPT, _SHOWN_OF_REPLY = 200, 600  # characters


def stop_tokens(config: Config, encoder: Encoder, findings: Findings) -> list[int]:
    """Those that end a reply in the rows, and those at which the model's own generation settings stop."""
    stops = set(findings.stop_tokens)
    if findings.used_tokenizer and encoder.tokenizer.eos_token_id is not None:
        stops.add(encoder.tokenizer.eos_token_id)
    if config.model.source and not config.data.tokenizer:  # another tokenizer gives those ids another meaning
        with suppress(OSError, ValueError):  # a model need not have such settings
            name, revision = name_and_revision(config.model.source)
            stated = GenerationConfig.from_pretrained(name, revision=revision or "main").eos_token_id
            stops.update(stated if isinstance(stated, list) else [] if stated is None else [stated])
    return sorted(stops)


def text_of(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> str:
    """Without special tokens, or those that only pad the model's vocabulary."""
    known = len(tokenizer)
    return tokenizer.decode([token for token in tokens if token < known], skip_special_tokens=True)


def shown_replies(config: Config) -> int:
    usual = _SHOWN_WITH_EXACT_MATCH if config.scores_answers else 0
    return usual if config.measure.replies is None else config.measure.replies


class Question(NamedTuple):
    prompt: list[int]
    reference: str | None


@dataclass
class Tally:
    rows: int = 0
    correct: int = 0
    shown: list[str] = field(default_factory=list)  # the first prompts with their replies, for the user alone


class Questions:
    """The evaluation rows as prompts: all of them for exact match, and else only those whose replies are shown."""

    def __init__(self, config: Config, encoder: Encoder, rows: Rows, decoder: Decoder) -> None:
        check_askable(config, rows)
        self._config, self._encoder, self._rows = config, encoder, rows
        self._positions = longest_row(decoder)
        self.is_scored = config.scores_answers
        self.count = len(rows) if self.is_scored else min(len(rows), shown_replies(config))
        if isinstance(rows, PromptRows):
            has_both = not (self.is_scored and any(prompt.reference is None for prompt in rows))
        else:
            first = rows.take([0])
            has_both = len(split_question(first.input_ids[0], first.labels[0])[0]) > 1
        if not (rows.summary.findings.used_tokenizer and has_both):
            asking = "Exact match" if self.is_scored else "measure.replies"
            raise InputError(f"{asking} needs rows of text with a prompt and a reply.")
        stops = stop_tokens(config, encoder, rows.summary.findings)
        self._stops = [token for token in stops if token < decoder.vocabulary]

    @classmethod
    def of_run(
        cls, config: Config, model: PreTrainedConfig, encoder: Encoder, evaluated: Rows, decoder: Decoder
    ) -> "Questions":
        """Rows that train.seq_len cut are read again, since that took their answers off."""
        if evaluated.summary.cut or evaluated.summary.dropped:
            evaluated = open_splits(config, model, encoder, lambda **_: None).evaluation(longest_row(decoder))
        return cls(config, encoder, evaluated, decoder)

    def answer(
        self, generate: Callable[..., list[Reply]], at_once: int, progress: Progress | None = None
    ) -> Iterator[Tally]:
        """Yields the tally so far after each call of `generate`. Every evaluation draws the same random numbers."""
        config, tokenizer, tally = self._config, self._encoder.tokenizer, Tally()
        generation, most = config.generation, config.measure.answer_tokens or config.generation.max_tokens
        for first in range(0, self.count, at_once):
            asked = self._take(range(first, min(first + at_once, self.count)))
            replies = generate(
                [question.prompt for question in asked],
                [min(most, self._positions - len(question.prompt)) for question in asked],
                temperature=generation.temperature or 0,
                top_p=generation.top_p,
                stop_tokens=self._stops,
                seed=seed_at(config.train.seed, first),
                progress=progress,
            )
            for question, reply in zip(asked, replies, strict=True):
                text = text_of(tokenizer, reply.tokens)
                is_correct = question.reference is not None and same_answer(text, question.reference)
                tally.rows, tally.correct = tally.rows + 1, tally.correct + is_correct
                if len(tally.shown) < shown_replies(config):
                    verdict = (" (correct)" if is_correct else " (wrong)") if self.is_scored else ""
                    tally.shown.append(_side_by_side(text_of(tokenizer, question.prompt), text, verdict))
            yield tally

    def _take(self, indices: range) -> list[Question]:
        if isinstance(self._rows, PromptRows):
            return [Question(prompt.tokens, prompt.reference) for prompt in self._rows.take(indices).prompts]
        batch, tokenizer = self._rows.take(indices), self._encoder.tokenizer
        parts = map(split_question, batch.input_ids, batch.labels)
        return [Question(prompt.tolist(), text_of(tokenizer, reference.tolist())) for prompt, reference in parts]


def longest_row(decoder: Decoder) -> int:
    return tabled_positions(decoder.model) or MOST_ROW_TOKENS


def _side_by_side(prompt: str, reply: str, verdict: str) -> str:
    """`repr` keeps each on one line, and control characters away from the terminal."""
    prompt = prompt if len(prompt) <= _SHOWN_OF_PROMPT else f"...{prompt[-_SHOWN_OF_PROMPT:]}"
    reply = reply if len(reply) <= _SHOWN_OF_REPLY else f"{reply[:_SHOWN_OF_REPLY]}..."
    return f"  Prompt: {prompt!r}\n  Reply{verdict}: {reply!r}"
