"""How Adam's moments are stored in 8 bits. The CPU's and the GPU's kernels both follow this.

A float's exponent and its first three mantissa bits make its level, so levels are 6% to 12% apart whatever the size. A
group of parameters stores one base level, and each of them a code that counts up from it, with 0 for zero. The variance
has 255 codes, which span a factor of 2**32, and the mean 127 and a sign.

- Rounding is stochastic, so a decay of 0.999 survives in the mean although it is far smaller than a level.
- The levels are fixed, so a moment that did not change is not rounded again when its group's base moves.
- A variance below its group's range is rounded up, and a mean to zero. Either makes a step smaller, and never larger.
"""

from typing import Any

GROUP = 64
SHIFT = 20  # bits of a float that its level leaves out
MEAN_CODES, VARIANCE_CODES = 127, 255
SIGN = 128  # the bit of a mean's code that marks it as negative
# No code may stand for a number that decays into a denormal, since only the CPU's kernel flushes those to zero.
LOWEST_BASE = 8 * 12

CODES = ("mean_code", "variance_code")  # the names of the uint8 arrays, which have an element for each parameter
BASES = ("mean_base", "variance_base")  # the names of the int16 arrays, which have an element for each group


def moments_between(arrays: dict[str, Any], start: int, stop: int) -> list[Any]:
    """The codes and then the bases of parameters `start` to `stop`. A group must begin at `start`."""
    groups = slice(start // GROUP, -(-stop // GROUP))
    return [arrays[name][start:stop] for name in CODES] + [arrays[name][groups] for name in BASES]
