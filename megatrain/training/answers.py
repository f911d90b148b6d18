"""Exact match: which part of a row is the question, and whether two replies give the same final answer."""

import re
from decimal import Decimal

import numpy as np

from megatrain.batch import IGNORED, Tokens

_STATED = re.compile(r"(?:^|\s)(?:####|The answer is:)[ \t]*(\S.*)")  # as GSM8K and MetaMathQA write it
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")


def split_question(input_ids: Tokens, labels: Tokens) -> tuple[Tokens, Tokens]:
    """Everything before the row's last run of targets, and that run."""
    targets = np.flatnonzero(labels[1:] != IGNORED) + 1
    start = targets[np.diff(targets, prepend=-1) > 1][-1]
    return input_ids[:start], input_ids[start : targets[-1] + 1]


def same_answer(reply: str, reference: str, is_cut: bool = False) -> bool:
    """If the reference marks no final answer, the whole texts are compared.

    A reply that `is_cut` must have marked its answer and finished it, since its last number is there only by chance.
    """
    expected = _marked(reference)
    if expected is None:
        return _normal(reply) == _normal(reference)
    if is_cut:
        stated = _STATED.search(reply)
        given = None if stated and stated.end() == len(reply) else _marked(reply)  # 12 may be the start of 125
        return given is not None and _normal(given) == _normal(expected)
    given = _marked(reply) or next(reversed(_NUMBER.findall(reply)), "")  # an untuned model marks no answer
    return _normal(given) == _normal(expected)


def _marked(text: str) -> str | None:
    stated = _STATED.search(text)  # the first, since a model that does not stop goes on to invent other problems
    return stated[1] if stated else next(reversed(_BOXED.findall(text)), None)


def _normal(answer: str) -> Decimal | str:
    bare = "".join(answer.split()).rstrip(".").strip("$")
    return Decimal(bare.replace(",", "")) if _NUMBER.fullmatch(bare) else bare
