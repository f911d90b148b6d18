"""Exact match: which part of a row is the question, and whether two replies give the same final answer."""

import re
from decimal import Decimal

import numpy as np

from megatrain.batch import IGNORED, Tokens

_STATED = re.compile(r"(?:^|\s)(####|The answer is:)[ \t]*(\S.*)")  # as GSM8K and MetaMathQA write it
_BRACES = re.compile(r"(?P<box>\\boxed\{)|\\.|(?P<opening>\{)|(?P<closing>\})")
_NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")
_TYPESETTING = re.compile(r"\\[,;! ()]|\s|\\(?:left|right)\b|(?<=\\)[dt](?=frac)")
_TEXT = re.compile(r"\\text\{([^{}]*)\}")
_AMOUNT = re.compile(rf"(?:\\\$)?({_NUMBER.pattern})(?:\\?%|\^\\circ|\\text\{{[^{{}}\d]*\}})?")


def split_question(input_ids: Tokens, labels: Tokens) -> tuple[Tokens, Tokens]:
    """Everything before the row's last run of targets, and that run."""
    targets = np.flatnonzero(labels[1:] != IGNORED) + 1
    start = targets[np.diff(targets, prepend=-1) > 1][-1]
    return input_ids[:start], input_ids[start : targets[-1] + 1]


def same_answer(reply: str, reference: str, is_cut: bool = False) -> bool:
    """If the reference marks no final answer, the whole texts are compared.

    A reply that `is_cut` must have marked its answer and finished it, since its last number is there only by chance.
    """
    reply, reference = (text.rpartition("</think>")[2] for text in (reply, reference))
    expected = _marked(reference)
    if expected is None:
        return _normal(reply) == _normal(reference)
    given = _marked(reply, is_cut)
    if given is None and not is_cut:  # an untuned model marks no answer
        given = next(reversed(_NUMBER.findall(reply)), None)
    return given is not None and _normal(given) == _normal(expected)


def _marked(text: str, is_cut: bool = False) -> str | None:
    """The first stated answer counts, since a model that does not stop goes on to invent other problems."""
    last_line_end = len(text.rstrip())
    for stated in _STATED.finditer(text):
        mark, answer = stated.groups()
        is_heading = mark == "####" and stated.end() < last_line_end and not isinstance(_normal(answer), Decimal)
        is_unfinished = is_cut and stated.end() == len(text)  # 12 may be the start of 125
        if not (is_heading or is_unfinished):
            return _last_boxed(answer) or answer
    return _last_boxed(text)


def _last_boxed(text: str) -> str | None:
    opened, inside = list[re.Match[str]](), None
    for brace in _BRACES.finditer(text):
        if brace["box"] or brace["opening"]:
            opened.append(brace)
        elif brace["closing"] and opened and (partner := opened.pop())["box"]:
            inside = slice(partner.end(), brace.start())
    return text[inside] if inside else None


def _normal(answer: str) -> Decimal | str:
    """Without what only dresses it: spacing, bold type, a currency or a unit."""
    bare = _TYPESETTING.sub("", answer).replace("{,}", ",").rstrip(".").strip("$*")
    if amount := _AMOUNT.fullmatch(bare) or _AMOUNT.fullmatch(bare := _TEXT.sub(r"\1", bare)):
        return Decimal(amount[1].replace(",", ""))
    return bare
