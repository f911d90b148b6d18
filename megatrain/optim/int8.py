"""How Adam's moments are stored in 8 bits. The CPU's and the GPU's kernels both follow this.

A float's exponent and its first three mantissa bits make its level, so levels are 6% to 12% apart whatever the size. A
group of parameters stores one base level, and each of them a code that counts up from it, with 0 for zero. The variance
has 255 codes, which span a factor of 2**32, and the mean 127 and a sign.

- Rounding is stochastic, so a decay of 0.999 survives in the mean although it is far smaller than a level.
- The levels are fixed, so a moment that did not change is not rounded again when its group's base moves.
- A variance below its group's range is rounded up, and a mean to zero. Either makes a step smaller, and never larger.
"""

from megatrain.state.layout import Array, Role

GROUP = 64
SHIFT = 20  # bits of a float that its level leaves out
MEAN_CODES, VARIANCE_CODES = 127, 255
SIGN = 128  # of a mean's code
LOWEST_BASE = (
    8 * 12
)  # so that no code stands for a number that decays into a denormal, which the two kernels treat apart

ARRAYS = (
    Array("mean_code", "uint8", Role.OPTIMIZER),
    Array("variance_code", "uint8", Role.OPTIMIZER),
    Array("mean_base", "int16", Role.OPTIMIZER, GROUP),
    Array("variance_base", "int16", Role.OPTIMIZER, GROUP),
)
