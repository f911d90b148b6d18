"""Marks that say whether a turn or a row is to be learned from. Every tool spells them in its own way."""

import re
from typing import Any

from megatrain.data.values import as_flag, is_blank
from megatrain.errors import InputError

# Names are compared without their separators.
_TRAINED = frozenset(
    "weight train training trainable trainon learn loss lossmask lossweight steplossmask computeloss".split()  # noqa: SIM905
)
_NOT_TRAINED = frozenset("masked ignore ignored skip exclude excluded noloss notrain".split())  # noqa: SIM905
_PARTIAL = ("traindetail", "trainingdetail")
_MAY_BE_MASK = re.compile("mask|weight|loss|train|learn|label|target|ignor|skip|exclu|supervis|grad")

_ROW_WEIGHT = re.compile("(sample|loss|row|example)?weight")
_GOOD_ROW = re.compile("(is)?(label|ktotag|good|correct|desirable|accepted|approved|preferred|chosen|valid|keep)")
_BAD_ROW = re.compile("(is)?(bad|wrong|incorrect|undesirable|rejected|negative|invalid)")
_NO = frozenset("-1 -1.0 no n f bad wrong incorrect undesirable rejected negative neg".split())  # noqa: SIM905


def take_turn_marks(fields: dict[str, Any], role: str) -> tuple[bool, bool]:
    """Remove a turn's marks. Returns whether it is trained, and whether a mark that earlier releases missed says no."""
    is_trained, is_revised = True, False
    for name in list(fields):
        plain = _plain(name)
        if plain in _PARTIAL and not is_blank(fields.pop(name)):
            raise InputError(f"{name} would train a part of a turn. Give such a row as segments instead.")
        if plain in _TRAINED or plain in _NOT_TRAINED:
            if (flag := as_flag(fields.pop(name))) is None:
                raise InputError(f"a turn's {name} must be 0 or 1, since every target counts the same.")
            trains = flag == (plain in _TRAINED)
            if trains and role != "assistant" and plain not in ("ignore", "ignored", "skip", "exclude", "excluded"):
                raise InputError(
                    f"{name} asks to train on a {role} turn, and only replies are targets. Take that mark off, or "
                    "give the row as segments."
                )
            is_trained &= trains
            is_revised |= not trains and name not in ("weight", "train", "training", "loss", "loss_mask")
        elif name in fields and _MAY_BE_MASK.search(plain) and not is_blank(fields[name]):
            raise _unknown_mask(name)
    return is_trained, is_revised


def check_unknown_fields(replies: list[dict[str, Any]]) -> None:
    """A field that is true in one reply and not in another may choose among them, whatever its name."""
    for name in {name: None for fields in replies for name, value in fields.items() if isinstance(value, bool)}:
        if name not in ("eot", "ipython") and len({fields.get(name) is True for fields in replies}) > 1:
            raise _unknown_mask(name, " If it chooses nothing, name the column with data.messages_column.")


def is_against_row(column: str, value: Any, is_text: bool) -> bool:
    """Whether a column says that its row should not be learned from like the others.

    Beside plain text, a label is the text's class.
    """
    plain, flag = _plain(column), as_flag(value)
    if _ROW_WEIGHT.fullmatch(plain):
        return flag is not True
    if plain in _TRAINED - {"loss"} or (_GOOD_ROW.fullmatch(plain) and not (is_text and plain == "label")):
        return flag is False or str(value).strip().lower() in _NO
    says_yes = flag is True or str(value).strip().lower() in ("yes", "y", "t")
    return says_yes and bool(plain in _NOT_TRAINED or _BAD_ROW.fullmatch(plain))


def _unknown_mask(name: str, otherwise: str = "") -> InputError:
    field = repr(name[:50])
    return InputError(
        f"a turn has the field {field}, which may say what to train on. Give each reply a weight of 0 or 1 in its "
        f"place.{otherwise}"
    ).quoting(field)


def _plain(name: str) -> str:
    return re.sub("[^a-z]", "", name)
