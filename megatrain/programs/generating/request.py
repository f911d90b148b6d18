"""What a caller asks for, and the replies as they grow. A row is one sample of one prompt."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatrain.errors import Diverged, InputError, require_range
from megatrain.kernels.sampling import draw
from megatrain.model.decoder import Decoder
from megatrain.model.positions import tabled_positions
from megatrain.model.seeds import seed_at
from megatrain.settings import MOST_ROW_TOKENS
from megatrain.system import Reply

Numbers = NDArray[np.int64]
Progress = Callable[[int, int], object]  # is told how many replies are finished, and how many tokens are drawn

_COLDEST = 1e-6  # a lower temperature would overflow fp32, and is greedy in all but name


@dataclass(frozen=True)
class Request:
    prompts: list[Numbers]
    max_tokens: Numbers  # for each prompt
    temperature: float
    top_p: float
    samples: int
    stop_tokens: Numbers
    seed: int

    def draw(self, logits: Tensor, bits: Tensor) -> Tensor:
        """`bits` is `Replies.random_bits` on the device. Returns (2, rows): tokens, and their log-probabilities."""
        drawn = draw(logits, bits.double() / 2**32, self.temperature, self.top_p)
        return torch.stack([part.double() for part in drawn])


def checked_request(
    decoder: Decoder,
    prompts: Iterable[Any],
    max_tokens: int | Sequence[int],
    temperature: float,
    top_p: float,
    samples: int,
    stop_tokens: Iterable[int],
    seed: int | None,
) -> Request:
    if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
        raise InputError("prompts must be a list of prompts, each a list of token ids.")
    rows = [_token_ids(prompt, f"Prompt {number}", decoder.vocabulary) for number, prompt in enumerate(prompts)]
    if empty := [number for number, row in enumerate(rows) if not len(row)]:
        raise InputError(f"Prompt {empty[0]} is empty. A prompt needs at least one token.")
    limits = list(max_tokens) if isinstance(max_tokens, Iterable) else [max_tokens] * max(1, len(rows))
    for limit in limits:
        _require_number("max_tokens", limit, Integral, 1, MOST_ROW_TOKENS)
    if isinstance(max_tokens, Iterable) and len(limits) != len(rows):
        raise InputError(f"max_tokens must be one number, or one for each of the {len(rows):,} prompts.")
    _require_number("samples", samples, Integral, 1, 2**20)
    _require_number("temperature", temperature, Real, 0)
    _require_number("top_p", top_p, Real, 0, 1)
    if not top_p:
        raise InputError("top_p must be above 0. For the likeliest token, use temperature=0.")
    if seed is not None:
        _require_number("seed", seed, Integral, 0)
    positions = tabled_positions(decoder.model)
    for number, (row, limit) in enumerate(zip(rows, limits, strict=False)):
        if positions and len(row) + limit > positions:
            raise InputError(
                f"This model has {positions:,} positions, so prompt {number}, with {len(row):,} tokens, "
                f"leaves no room for max_tokens={limit:,}."
            )
    stops = _token_ids([*stop_tokens] if isinstance(stop_tokens, Iterable) else None, "stop_tokens", decoder.vocabulary)
    if seed is None:
        seed = int(torch.randint(2**62, (), device="cpu")) if temperature else 0
    temperature = max(float(temperature), _COLDEST) if temperature else 0.0
    most = np.array(limits[: len(rows)], dtype=np.int64)
    return Request(rows, most, temperature, float(top_p), int(samples), stops, int(seed))


def _require_number(name: str, value: Any, kind: type, *bounds: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise InputError(f"{name} must be {'a whole number' if kind is Integral else 'a number'}, not {value!r}.")
    require_range(name, value, *bounds)  # type: ignore[arg-type]


def _token_ids(values: Any, name: str, vocabulary: int) -> Numbers:
    try:
        array = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(f"{name} must be a list of token ids.")
    if (outside := array[(array < 0) | (array >= vocabulary)]).size:
        raise InputError(f"{name} has the token {outside[0]}, but the model's vocabulary has {vocabulary:,}.")
    return array.astype(np.int64)


def generating_words(done: int, tokens: int) -> str:
    return f"generating, {tokens:,} tokens so far, {done:,} replies finished"


class Replies:
    """Sample `s` of prompt `p` is row `p * samples + s`."""

    def __init__(self, request: Request, progress: Progress | None = None) -> None:
        self.request, self._progress = request, progress
        self.limits = np.repeat(request.max_tokens, request.samples)
        self.prompt_lengths = np.repeat([len(prompt) for prompt in request.prompts], request.samples)
        self.lengths = np.zeros_like(self.limits)
        self.is_done = np.zeros(len(self.limits), dtype=bool)
        self._tokens = np.zeros((len(self.limits), self.limits.max()), dtype=np.int32)
        self._log_probabilities = np.zeros(self._tokens.shape, dtype=np.float32)
        self._key = np.uint64(seed_at(request.seed))

    def rows_of(self, prompts: Sequence[int]) -> Numbers:
        samples = self.request.samples
        return (np.array(prompts, dtype=np.int64)[:, None] * samples + np.arange(samples)).ravel()

    def tokens_at(self, rows: Numbers, places: Numbers) -> Numbers:
        return self._tokens[rows, places].astype(np.int64)

    def random_bits(self, rows: Numbers) -> Numbers:
        """(2, rows) of 32 bits for each row's next token: a hash of the seed, the row and the token's place in it.

        So a row draws the same numbers whenever it runs, and whichever rows run beside it. The hash is SplitMix64.
        """
        bits = (rows << 32 | self.lengths[rows]).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + self._key
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        return np.stack([bits >> np.uint64(32), bits & np.uint64(2**32 - 1)]).astype(np.int64)

    def draw_next(self, rows: Numbers, logits: Tensor) -> None:
        self.extend(rows, self.request.draw(logits, torch.from_numpy(self.random_bits(rows)).to(logits.device)))

    def extend(self, rows: Numbers, drawn: Tensor) -> None:
        """By one token each, from `Request.draw`."""
        tokens, log_probabilities = drawn.cpu().numpy()
        if not np.isfinite(log_probabilities).all():
            raise Diverged("The model's logits are not finite, so nothing can be sampled. It may have diverged.")
        self._tokens[rows, self.lengths[rows]] = tokens
        self._log_probabilities[rows, self.lengths[rows]] = log_probabilities
        self.lengths[rows] += 1
        self.is_done[rows] = (self.lengths[rows] == self.limits[rows]) | np.isin(tokens, self.request.stop_tokens)
        if self._progress:
            self._progress(int(self.is_done.sum()), int(self.lengths.sum()))

    def reply(self, row: int) -> Reply:
        tokens = self._tokens[row, : self.lengths[row]].tolist()
        log_probabilities = torch.from_numpy(self._log_probabilities[row, : len(tokens)].copy())
        return Reply(tokens, log_probabilities, stopped=bool(tokens[-1] in self.request.stop_tokens))
