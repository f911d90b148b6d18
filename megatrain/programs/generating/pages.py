"""Decides which rows run, and which pages of the cache they have. It holds no tensor."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatrain.programs.generating.request import Numbers, Replies, Request

SPARE_PAGES = 1  # page 0 takes the keys of rows that only pad a step
_RECENT_STEPS = 256  # far more than capturing a graph of another width costs


def pages_needed(request: Request, page_tokens: int) -> tuple[Numbers, Numbers]:
    """For each prompt: its own pages, and those of one reply. A reply's last token is never stored."""
    lengths = np.array([len(prompt) for prompt in request.prompts])
    return -(-lengths // page_tokens), -(-(request.max_tokens - 1) // page_tokens)


class Step(NamedTuple):
    """The first lines of the array that describes one step. Each has a column for each row, and the table follows."""

    tokens: slice = slice(0, 1)
    lengths: slice = slice(1, 3)  # of the prompt, and of the whole row
    places: slice = slice(3, 5)  # the page of the row's last token, and its place there
    random_bits: slice = slice(5, 7)
    table: slice = slice(7, None)


STEP = Step()


class Schedule:
    """Rows start in order, and take pages as they grow. One starts when the reply that it is expected to give has room.

    If pages run out all the same, the latest row is preempted: it waits again, and its steps are later repeated with
    the tokens that it had drawn. Drawing them anew would favour short replies.
    """

    def __init__(self, replies: Replies, prompts: Sequence[int], most_rows: int, pages: int, page_tokens: int) -> None:
        self._replies, self._samples = replies, replies.request.samples
        self._most_rows, self._page_tokens = most_rows, page_tokens
        self._prompt_pages, self._reply_pages = pages_needed(replies.request, page_tokens)
        self._waiting = deque(replies.rows_of(prompts).tolist())
        self._free = list(range(pages - 1, SPARE_PAGES - 1, -1))
        self._of_prompt: dict[int, list[int]] = {}
        self._recent_rows = deque[int](maxlen=_RECENT_STEPS)
        # The compiler would specialise on a width of 1.
        self.table_width = max(2, int((self._prompt_pages + self._reply_pages).max()))
        self.running: Numbers = np.zeros(0, dtype=np.int64)
        # For each running row: its pages, followed by zeros, and how many of its reply's tokens they hold.
        self._table = np.zeros((0, self.table_width), dtype=np.int64)
        self._stored: Numbers = np.zeros(0, dtype=np.int64)

    def __bool__(self) -> bool:
        return bool(self._waiting or len(self.running))

    @property
    def most_rows_soon(self) -> int:
        """In this step, and likely in the next ones. It changes seldom while rows wait."""
        return max(len(self.running), min(len(self.running) + len(self._waiting), max(self._recent_rows, default=0)))

    def admit(self) -> list[int]:
        """Start the waiting rows that fit. Returns the prompts that must be computed before the next step."""
        if not self._waiting or len(self.running) == self._most_rows:
            return []
        expected, taken = self._expected_pages(), -(-self._stored // self._page_tokens)
        unclaimed = len(self._free) - int((self._claims(self.running, expected) - taken).sum())
        prompts, rows = list[int](), list[int]()
        while self._waiting and len(self.running) + len(rows) < self._most_rows:
            prompt, claim = self._waiting[0] // self._samples, int(self._claims(self._waiting[0], expected))
            new_pages = 0 if prompt in self._of_prompt else int(self._prompt_pages[prompt])
            if new_pages + claim > unclaimed:
                break
            if new_pages:
                if not prompts and not self._is_worth_a_pass(unclaimed / (claim + new_pages / self._samples)):
                    break
                self._of_prompt[prompt] = [self._free.pop() for _ in range(new_pages)]
                prompts.append(prompt)
            unclaimed -= new_pages + claim
            rows.append(self._waiting.popleft())
        if rows:
            self._add(rows)
        assert len(self.running), "the cache must hold at least the longest row"
        return prompts

    def retire(self) -> None:
        """Take back the pages of finished rows."""
        if (is_done := self._replies.is_done[self.running]).any():
            self._remove(is_done)

    def places_of(self, prompt: int) -> Numbers:
        """(2, tokens): each token's page, and its place there."""
        pages, offsets = np.divmod(np.arange(len(self._replies.request.prompts[prompt])), self._page_tokens)
        return np.stack([np.array(self._of_prompt[prompt])[pages], offsets])

    def grow(self) -> None:
        """Give a page to each row whose next token begins one."""
        while len(growing := np.flatnonzero(self._stored % self._page_tokens == 0)) > len(self._free):
            self._preempt()
        self._table[growing, self._last_pages()[growing]] = [self._free.pop() for _ in growing]

    def step(self, columns: int | None = None) -> Numbers:
        """The running rows, laid out as `STEP` says. With `columns`, the array is padded to one shape for all steps."""
        replies, rows, last_pages = self._replies, self.running, self._last_pages()
        prompts = replies.prompt_lengths[rows]
        width = self.table_width if columns else max(2, last_pages.max() + 1)
        step = np.zeros((STEP.table.start + width, columns or len(rows)), dtype=np.int64)
        step[STEP.lengths] = [[0], [1]]
        own = step[:, : len(rows)]
        own[STEP.tokens] = replies.tokens_at(rows, self._stored)
        own[STEP.lengths] = prompts, prompts + self._stored + 1
        own[STEP.places] = self._table[np.arange(len(rows)), last_pages], self._stored % self._page_tokens
        own[STEP.random_bits] = replies.random_bits(rows)
        own[STEP.table] = self._table[:, :width].T
        return step

    def advance(self) -> Numbers:
        """After a step. Returns the columns whose token is new, which leaves out rows that are catching up."""
        self._stored += 1
        self._recent_rows.append(len(self.running))
        return np.flatnonzero(self._stored == self._replies.lengths[self.running])

    def _expected_pages(self) -> int:
        """Of a reply. The tokens of unfinished ones count too, or the first to finish would make all seem short."""
        replies = self._replies
        if not (len(replies.request.stop_tokens) and (finished := replies.is_done.sum())):
            return self.table_width
        return math.ceil(replies.lengths.sum() / finished / self._page_tokens)

    def _claims(self, rows: Numbers | int, expected: int) -> Numbers:
        """The pages that each reply is likely to take. A long one is allowed at least a page more than it fills."""
        ahead = self._replies.lengths[rows] // self._page_tokens + 2
        return np.minimum(self._reply_pages[rows // self._samples], np.maximum(ahead, expected))

    def _is_worth_a_pass(self, rows_with_pages: float) -> bool:
        """A pass over new prompts holds up every running row, so it waits until it can serve several."""
        room = min(self._most_rows - len(self.running), rows_with_pages)
        return room >= min(len(self._waiting), len(self.running) // 8)

    def _last_pages(self) -> Numbers:
        """For each running row, the column of the table that its next token goes to."""
        return self._prompt_pages[self.running // self._samples] + self._stored // self._page_tokens

    def _add(self, rows: list[int]) -> None:
        lines = np.zeros((len(rows), self.table_width), dtype=np.int64)
        for line, row in zip(lines, rows, strict=True):
            pages = self._of_prompt[row // self._samples]
            line[: len(pages)] = pages
        self.running, self._table = np.concatenate([self.running, rows]), np.concatenate([self._table, lines])
        self._stored = np.pad(self._stored, (0, len(rows)))

    def _preempt(self) -> None:
        """The first row is never preempted, since the cache holds the longest row."""
        if self._waiting and self._waiting[0] // self._samples in self._of_prompt.keys() - self._running_prompts():
            self._free += self._of_prompt.pop(self._waiting[0] // self._samples)
            return
        self._waiting.appendleft(int(self.running[-1]))
        self._remove(self.running == self.running[-1])

    def _remove(self, leaves: NDArray[np.bool_]) -> None:
        """A prompt keeps its pages while one of its samples runs, or is the next to start."""
        for row, line in zip(self.running[leaves].tolist(), self._table[leaves], strict=True):
            own = line[self._prompt_pages[row // self._samples] :]
            self._free += own[own > 0].tolist()
        self.running, self._table, self._stored = self.running[~leaves], self._table[~leaves], self._stored[~leaves]
        following = {self._waiting[0] // self._samples} if self._waiting else set()
        for prompt in self._of_prompt.keys() - self._running_prompts() - following:
            self._free += self._of_prompt.pop(prompt)

    def _running_prompts(self) -> set[int]:
        return set((self.running // self._samples).tolist())
