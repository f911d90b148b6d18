"""What reading and encoding rows brings to light, besides their tokens."""

from dataclasses import dataclass, field

_MOST_NAMES = 100  # of unused things; a file with new column names in every row could have any number


@dataclass
class Findings:
    unused: list[str] = field(default_factory=list)  # columns, fields and turns that change nothing
    stop_tokens: list[int] = field(default_factory=list)  # those that end a reply, at which generating must stop
    used_tokenizer: bool = False
    revised_in: int = 0  # encodings before this one may have given other tokens or targets (see `rows.ENCODING`)

    def revise(self, encoding: int, condition: object = True) -> None:
        if condition:
            self.revised_in = max(self.revised_in, encoding)

    def leave_unused(self, what: str) -> None:
        if what not in self.unused and len(self.unused) < _MOST_NAMES:
            self.unused.append(what)

    def stop_at(self, token: int) -> None:
        if token not in self.stop_tokens:
            self.stop_tokens.append(token)

    def add(self, other: "Findings") -> None:
        for what in other.unused:
            self.leave_unused(what)
        for token in other.stop_tokens:
            self.stop_at(token)
        self.used_tokenizer |= other.used_tokenizer
        self.revise(other.revised_in)
