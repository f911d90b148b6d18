"""Decides which rows run, and which pages of the cache they have. It holds no tensor."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megatrain.programs.generating.request import Numbers, Replies, Request

SPARE_PAGES = 1  # page 0 takes the keys of rows that only pad a step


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
    """Rows start in order. One starts only when its longest reply has pages, so none is ever set back."""

    def __init__(self, replies: Replies, prompts: Sequence[int], most_rows: int, pages: int, page_tokens: int) -> None:
        self._replies, self._samples = replies, replies.request.samples
        self._most_rows, self._page_tokens = most_rows, page_tokens
        self._prompt_pages, self._reply_pages = pages_needed(replies.request, page_tokens)
        self._waiting = deque(replies.rows_of(prompts).tolist())
        self._free = list(range(pages - 1, SPARE_PAGES - 1, -1))
        self._of_prompt: dict[int, list[int]] = {}
        self._unfinished = dict.fromkeys(prompts, self._samples)
        # The compiler would specialise on a width of 1.
        self.table_width = max(2, int((self._prompt_pages + self._reply_pages).max()))
        self.running: Numbers = np.zeros(0, dtype=np.int64)
        self._table = np.zeros((0, self.table_width), dtype=np.int64)  # a line for each running row

    def __bool__(self) -> bool:
        return bool(self._waiting or len(self.running))

    @property
    def most_rows_to_come(self) -> int:
        """No later step has more."""
        return min(self._most_rows, len(self.running) + len(self._waiting))

    def admit(self) -> list[int]:
        """Start the waiting rows that fit. Returns the prompts that must be computed before the next step."""
        # A pass over new prompts holds up every running row, so it waits until it can serve several.
        is_worth_a_pass = self._room_for_rows() >= min(len(self._waiting), len(self.running) // 8)
        prompts, rows, lines = list[int](), list[int](), list[list[int]]()
        while self._waiting and len(self.running) + len(rows) < self._most_rows:
            prompt = self._waiting[0] // self._samples
            is_new = prompt not in self._of_prompt
            needed = self._reply_pages[prompt] + (self._prompt_pages[prompt] if is_new else 0)
            if needed > len(self._free) or (is_new and not is_worth_a_pass):
                break
            if is_new:
                self._of_prompt[prompt] = self._take(self._prompt_pages[prompt])
                prompts.append(prompt)
            pages = self._of_prompt[prompt] + self._take(self._reply_pages[prompt])
            rows.append(self._waiting.popleft())
            lines.append(pages + [0] * (self.table_width - len(pages)))
        if rows:
            self.running, self._table = np.concatenate([self.running, rows]), np.concatenate([self._table, lines])
        assert len(self.running), "the cache must hold at least the longest row"
        return prompts

    def retire(self) -> None:
        """Take back the pages of finished rows, and those of a prompt after its last sample."""
        is_done = self._replies.is_done[self.running]
        for row, line in zip(self.running[is_done].tolist(), self._table[is_done], strict=True):
            prompt = row // self._samples
            self._free += line[self._prompt_pages[prompt] :][: self._reply_pages[prompt]].tolist()
            self._unfinished[prompt] -= 1
            if not self._unfinished[prompt]:
                self._free += self._of_prompt.pop(prompt)
        self.running, self._table = self.running[~is_done], self._table[~is_done]

    def places_of(self, prompt: int) -> Numbers:
        """(2, tokens): each token's page, and its place there."""
        pages, offsets = np.divmod(np.arange(len(self._replies.request.prompts[prompt])), self._page_tokens)
        return np.stack([np.array(self._of_prompt[prompt])[pages], offsets])

    def step(self, columns: int | None = None) -> Numbers:
        """The running rows, laid out as `STEP` says. With `columns`, the array is padded to one shape for all steps."""
        replies, rows = self._replies, self.running
        prompts, lengths = replies.prompt_lengths[rows], replies.lengths[rows]
        own_page, offsets = np.divmod(lengths - 1, self._page_tokens)
        last_page = self._prompt_pages[rows // self._samples] + own_page
        width = self.table_width if columns else max(2, last_page.max() + 1)
        step = np.zeros((STEP.table.start + width, columns or len(rows)), dtype=np.int64)
        step[STEP.lengths] = [[0], [1]]
        own = step[:, : len(rows)]
        own[STEP.tokens] = replies.last_tokens(rows)
        own[STEP.lengths] = prompts, prompts + lengths
        own[STEP.places] = self._table[np.arange(len(rows)), last_page], offsets
        own[STEP.random_bits] = replies.random_bits(rows)
        own[STEP.table] = self._table[:, :width].T
        return step

    def _room_for_rows(self) -> float:
        """About how many more rows could start, if they were like the next one."""
        if not self._waiting:
            return 0
        prompt = self._waiting[0] // self._samples
        pages = self._reply_pages[prompt] + self._prompt_pages[prompt] / self._samples
        return min(self._most_rows - len(self.running), len(self._free) / pages)

    def _take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]
