"""Reward functions, which are called as TRL's GRPOTrainer calls them."""

import asyncio
import copy
import inspect
import math
import numbers
import re
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from megatrain.data.prompt_rows import PromptRows
from megatrain.errors import InputError, first_line, listed, notify
from megatrain.training.answers import same_answer
from megatrain.training.samples import Samples
from megatrain.training.user_files import load_named, place_in

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_LARGEST = 1e30  # of a reward. Its square must be a finite number


class Rewards:
    """Making it loads the functions, and refuses one that needs a column which some of the `data` lack."""

    def __init__(self, names: Sequence[str], data: Sequence[PromptRows | None], steps: int) -> None:
        """None among the `data` stands for random tokens."""
        self._steps = steps
        self._columns = sorted(set[str]().union(*(rows.columns for rows in data if rows)))
        if len(set(names)) < len(names):
            raise InputError("train.reward names one reward twice.")
        short = [name.rpartition(":")[2] for name in names]
        labels = [each if short.count(each) == 1 else f"{each}_{place + 1}" for place, each in enumerate(short)]
        self._names = dict(zip(labels, names, strict=True))
        runner = asyncio.Runner()  # one loop for the whole run, since a reward's clients stay bound to their first
        weakref.finalize(self, runner.close)
        self._functions = {name: _Function(name, runner) for name in names if name not in _BUILT_IN}
        for rows in data:
            if "exact_match" in names and (rows is None or rows.without_reference):
                raise InputError(
                    "train.reward=exact_match needs an answer in every row, and "
                    f"{f'{rows.without_reference:,} have' if rows else 'random tokens have'} none. Name its column "
                    "with data.prompt_column and data.response_column."
                )
            for function in self._functions.values():
                function.check(rows.columns if rows else set())

    def __call__(self, samples: Samples, step: int) -> tuple[Tensor, dict[str, float]]:
        """Each reply's sum in fp64, or NaN if every reward gave it None. Then the metrics of the single rewards."""
        logged: dict[str, list[float]] = defaultdict(list)
        scores = {}
        for label, name in self._names.items():
            if name in _BUILT_IN:
                scores[label] = torch.tensor(_BUILT_IN[name](samples), dtype=torch.float64)
            else:
                scores[label] = self._functions[name](self._arguments(samples, step, logged), len(samples.replies))
        each = torch.stack(list(scores.values()))
        if each.isnan().all():
            raise InputError("Every reward returned None for every reply, so there is nothing to learn from.")
        applying = {label: values for label, values in scores.items() if len(scores) > 1 and not values.isnan().all()}
        metrics = {f"reward/{label}": values.nanmean().item() for label, values in applying.items()}
        metrics |= {f"logged/{name}": sum(values) / len(values) for name, values in logged.items()}
        return each.nansum(dim=0).masked_fill(each.isnan().all(dim=0), math.nan), metrics

    def _arguments(self, samples: Samples, step: int, logged: dict[str, list[float]]) -> dict[str, Any]:
        """They are copies, so that a function that changes them harms nothing."""
        prompts = copy.deepcopy([samples.given(row) for row in range(len(samples.replies))])
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, samples.texts, strict=True)
        ]
        return {
            **copy.deepcopy({name: [each.columns.get(name) for each in samples.prompts] for name in self._columns}),
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [list(reply.tokens) for reply in samples.replies],
            "trainer_state": SimpleNamespace(global_step=max(step - 1, 0), max_steps=self._steps),
            "log_metric": lambda name, value: logged[str(name)].append(float(value)),
            "log_extra": lambda *_, **__: notify("A reward calls log_extra, whose columns are not kept."),
        }


class _Function:
    """One of the user's. Columns reach it under the letter case that it asks for them in."""

    def __init__(self, named: str, runner: asyncio.Runner) -> None:
        self._runner = runner
        file, _, self._name = named.rpartition(":")
        self._path = Path(file).expanduser().resolve()
        function = load_named(named, "train.reward")
        if not callable(function) or isinstance(function, type):
            raise InputError(f"{self._name} in {file} must be a function of prompts, completions and **kwargs.")
        self._function: Callable[..., Any] = function
        parameters = inspect.signature(function).parameters.values()
        by_name = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        rest = next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), None)
        if any(each.kind is each.POSITIONAL_ONLY and each.default is each.empty for each in parameters):
            raise InputError(f"{self._name} in {file} must take its arguments by name.")
        looked_up = _looked_up(function, rest) if rest else []
        self._takes_any = rest is not None
        self._named = [*(each.name for each in by_name), *looked_up]
        self._needed = [*(each.name for each in by_name if each.default is each.empty), *looked_up]

    def check(self, columns: set[str]) -> None:
        if missing := [name for name in self._needed if name not in _ALWAYS_GIVEN and name.lower() not in columns]:
            found = listed(sorted(columns), 20)
            raise InputError(
                f"The reward {self._name} needs the column {listed(missing)}, but the data has {found or 'none'} "
                "beside the prompt. A reward also gets prompts, completions and completion_ids."
            ).quoting(found)

    def __call__(self, arguments: dict[str, Any], count: int) -> Tensor:
        named = {name: arguments[name.lower()] for name in self._named if name.lower() in arguments}
        try:
            returned = self._function(**(arguments | named if self._takes_any else named))
            returned = self._runner.run(returned) if inspect.iscoroutine(returned) else returned
        except (Exception, SystemExit) as error:
            said, place = first_line(error)[:300], place_in(self._path, error)
            raise InputError(f"The reward {self._name} raised {type(error).__name__} in {place}: {said}").quoting(
                said
            ) from error
        values = returned.tolist() if isinstance(returned, Tensor | np.ndarray) else returned
        if not isinstance(values, list | tuple) or len(values) != count:
            what = f"{len(values):,} values" if isinstance(values, list | tuple) else f"one {type(values).__name__}"
            raise InputError(f"The reward {self._name} returned {what}, and not a list of {count:,} numbers.")
        return torch.tensor([*map(self._number, values)], dtype=torch.float64)

    def _number(self, value: Any) -> float:
        if value is None:
            return math.nan
        if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
            value = value.item()
        if not isinstance(value, numbers.Real) or not -_LARGEST < cast(float, value) < _LARGEST:
            shown = repr(value)[:80]
            raise InputError(
                f"The reward {self._name} returned {shown} for a reply. It must give a finite number, or None where "
                "it does not apply."
            ).quoting("" if isinstance(value, numbers.Real) else shown)
        return float(value)


def _looked_up(function: Callable[..., Any], rest: str) -> list[str]:
    """The names that the function's source reads as kwargs["name"], and names nowhere else, as a guard would."""
    with suppress(OSError, TypeError):
        source = re.sub(r"(?m)#.*$", "", inspect.getsource(function))
        names = re.findall(rf"""\b{rest}\[["'](\w+)["']\]""", source)
        unguarded = (name for name in names if len(re.findall(rf"""["']{name}["']""", source)) == names.count(name))
        return [] if "KeyError" in source else list(dict.fromkeys(unguarded))
    return []


def _exact_match(samples: Samples) -> list[float]:
    """A reference of one line may be the bare answer, which a reply then marks or ends with."""
    scores = []
    for text, prompt, reply in zip(samples.texts, samples.prompts, samples.replies, strict=True):
        reference = str(prompt.reference).strip()
        forms = [reference] if "\n" in reference else [reference, f"#### {reference}"]
        scores.append(float(any(same_answer(text, form, is_cut=not reply.stopped) for form in forms)))
    return scores


def _random(samples: Samples) -> list[float]:
    """For measuring speed. It differs within every group, even between equal replies, so no group is skipped."""
    return [zlib.crc32(f"{row} {reply.tokens}".encode()) / 2**32 for row, reply in enumerate(samples.replies)]


_BUILT_IN = {"exact_match": _exact_match, "random": _random}
