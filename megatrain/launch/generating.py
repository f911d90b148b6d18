"""`task=generate`: replies to the data's prompts in a file, or the speed of generating on random prompts."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from secrets import token_hex
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from megatrain.config.schema import REPLIES_FOLDER, Config
from megatrain.data.encoding import Encoder
from megatrain.data.prompt_rows import Prompt, PromptRows, prompts_of
from megatrain.data.sources import RandomTokens
from megatrain.errors import InputError
from megatrain.hardware.devices import has_triton
from megatrain.model.seeds import seed_at
from megatrain.programs.generating.untrained import Untrained, rows_in_a_call
from megatrain.system import Reply
from megatrain.training.batches import open_prompts
from megatrain.training.opening import open_model, open_untrained, pinned
from megatrain.training.replies import stop_tokens, text_of
from megatrain.training.write_rows import rows_file

Report = Callable[..., None]

_FEWEST_COMPILED_TOKENS = 2**19  # that a run may draw. With fewer, compiling takes longer than it saves


class _Call(NamedTuple):
    prompts: list[Prompt]
    max_tokens: int | list[int]


class _FromData:
    """Each call's replies are in the file before the next begins."""

    def __init__(self, config: Config, model: PreTrainedConfig, encoder: Encoder, at_once: int, report: Report) -> None:
        self._config, self._encoder, self._at_once = config, encoder, at_once
        splits = open_prompts(config, model, encoder, report, config.generation.max_tokens)
        rows = splits.evaluation() if config.data.eval_path or config.data.holdout else splits.training()
        assert isinstance(rows, PromptRows)
        self._rows, self.prompts, self.untimed_calls = rows, len(rows), 0
        stops = stop_tokens(config, encoder, rows.summary.findings)
        self.stop_tokens = [token for token in stops if token < model.get_text_config().vocab_size]
        self._tokenizer = encoder.tokenizer if rows.summary.findings.used_tokenizer else None
        own_name = f"{REPLIES_FOLDER}/{datetime.now(UTC):%Y%m%dT%H%M%S}-{token_hex(3)}.jsonl"
        self._path, self._mode = rows_file(config, own_name, splits), "w"
        report(rows=rows.summary.counts(), said=f"The replies go to {self._path}")

    def calls(self) -> Iterator[_Call]:
        for first in range(0, self.prompts, self._at_once):
            taken = self._rows.take(range(first, min(first + self._at_once, self.prompts)))
            yield _Call(taken.prompts, self._config.generation.max_tokens)

    def keep(self, prompts: list[Prompt], replies: list[Reply]) -> None:
        samples = len(replies) // len(prompts)
        try:
            with self._path.open(self._mode, encoding="utf-8", errors="backslashreplace") as file:
                for row, reply in enumerate(replies):
                    print(json.dumps(self._line(prompts[row // samples], reply), ensure_ascii=False), file=file)
        except OSError as error:
            raise InputError(f"Cannot write to rows_path={self._path}: {error.strerror}.") from error
        self._mode = "a"

    def _line(self, prompt: Prompt, reply: Reply) -> dict[str, Any]:
        """A column of the data that has one of these names stays, with `given_` before it."""
        own = {
            "prompt": prompt.tokens if prompt.given is None else prompt.given,
            "reply": text_of(self._tokenizer, reply.tokens) if self._tokenizer else None,
            "reply_ids": reply.tokens,
            "stopped": reply.stopped,
        }
        return own | {f"given_{name}" if name in own else name: value for name, value in prompt.columns.items()}


class _AtRandom:
    """For measuring. Prompts fill the rest of a row, and no reply stops early."""

    def __init__(self, config: Config, model: PreTrainedConfig) -> None:
        train, most = config.train, config.generation.max_tokens
        assert train.batch_size and train.seq_len
        if train.seq_len <= most:
            raise InputError(
                f"generation.max_tokens={most} leaves no room for a random prompt in train.seq_len={train.seq_len}."
            )
        vocabulary, self._calls = model.get_text_config().vocab_size, train.steps or 1
        self._prompts = RandomTokens(vocabulary, train.batch_size, train.seq_len - most, train.seed)
        self._replies = RandomTokens(vocabulary, train.batch_size, most, train.seed, config.data.lengths)
        self.prompts, self.stop_tokens = self._calls * train.batch_size, list[int]()
        self.untimed_calls = min(config.measure.warmup_steps, self._calls - 1)

    def calls(self) -> Iterator[_Call]:
        for call in range(self._calls):
            yield _Call(prompts_of(self._prompts.batch(call)), self._replies.batch(call).lengths)

    def keep(self, prompts: list[Prompt], replies: list[Reply]) -> None:
        pass


def generate(config: Config, report: Report, show: Callable[[str], None]) -> None:
    """`show` takes a line of progress, and may drop it."""
    config = pinned(config)
    model, encoder = open_model(config)
    untrained, filled_in = open_untrained(config, model)
    samples, generation = config.train.samples or 1, config.generation
    with closing(untrained):
        report(config=asdict(filled_in), parameters=untrained.decoder.parameters)
        at_once = max(1, rows_in_a_call(untrained.device) // samples)
        has_data = config.data.path or config.data.eval_path
        work = _FromData(config, model, encoder, at_once, report) if has_data else _AtRandom(filled_in, model)
        meter = _Meter(work.prompts * samples, show)
        untrained.load(config.model.source, _compiles(config, untrained, meter.rows * generation.max_tokens))
        for number, (prompts, max_tokens) in enumerate(work.calls()):
            meter.begin()
            replies = untrained.generate(
                [prompt.tokens for prompt in prompts],
                max_tokens,
                generation.sampling_temperature,
                generation.top_p,
                samples,
                work.stop_tokens,
                seed_at(config.train.seed, number),
                progress=meter.progress,
            )
            meter.end(replies)
            work.keep(prompts, replies)
            report(step_tokens=[*meter.tokens], step_seconds=[*meter.seconds])
    timed = slice(work.untimed_calls, None)
    rate = sum(meter.tokens[timed]) / sum(meter.seconds[timed])
    report(said=f"Generated {meter.done:,} replies, {sum(meter.tokens):,} tokens, {rate:,.0f} tokens a second")
    report(tokens_per_second=rate, timed_steps=len(meter.tokens[timed]))
    if has_data and meter.cut:
        report(warning=f"{meter.cut:,} replies were cut at generation.max_tokens={generation.max_tokens}.")


def _compiles(config: Config, untrained: Untrained, most_tokens: int) -> bool:
    if config.system.compile is not None:
        return config.system.compile
    return untrained.device.type == "cuda" and most_tokens >= _FEWEST_COMPILED_TOKENS and has_triton()


class _Meter:
    def __init__(self, rows: int, show: Callable[[str], None]) -> None:
        self.rows, self._show = rows, show
        self.done = self.cut = 0
        self.tokens: list[int] = []  # of each call
        self.seconds: list[float] = []

    def begin(self) -> None:
        self._began = time.perf_counter()

    def progress(self, done: int, tokens: int) -> None:
        elapsed = sum(self.seconds) + time.perf_counter() - self._began
        rate = (sum(self.tokens) + tokens) / elapsed
        line = f"Replies: {self.done + done:,} of {self.rows:,}, {rate:,.0f} tokens a second"
        # It goes by whole calls, since the last few replies of each draw their tokens far more slowly.
        if self.done and (left := round(self.rows * sum(self.seconds) / self.done - elapsed)) > 0:
            line += f", {timedelta(seconds=left)} left"
        self._show(line)

    def end(self, replies: list[Reply]) -> None:
        self.seconds.append(time.perf_counter() - self._began)
        self.tokens.append(sum(len(reply.tokens) for reply in replies))
        self.done += len(replies)
        self.cut += sum(not reply.stopped for reply in replies)
