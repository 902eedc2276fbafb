"""The constants of the cost model, fitted to kernels timed on an H100. docs/performance.md gives the method."""

# Registers of a thread: a base, then for each element held, each temporary, each element of a computed operand,
# each byte on its way through, and each element of the largest tile.
REGISTERS = (15.34, 0.94, 1.04, 0.51, 0.09, 0.2)
# The slowdown for each unit by which the registers wanted exceed those available.
SPILL = 2.0

# Matrix instructions: the share of the card's rate, and the width at which it halves for a computed or a loaded left.
PEAK = 1.3
COLUMNS = (16.0, 56.0)
# The share left when warp groups split the columns of one tile, and when there are too few rows for a warp group.
SPLIT_COLUMNS = 0.57
SMALL_PRODUCT = 0.25
# In additions, for each element: a computed right operand, by whether a product made it, and a computed left one.
STAGING = (7.3, 0.8)
PROLOGUE = 3.3

# The cost of an operation, without and beside matrix instructions.
ARITHMETIC = 1.0
ARITHMETIC_BESIDE = 0.84
# The cost of a byte, and the length of run, in bytes, that doubles it.
LOAD = 0.5
OPERAND_LOAD = 0.73
STORE = 1.5
SHORT_RUN = 26.0

# Seconds of waiting: at the start, in each round, for each round's loads by the number of stages, and at each product,
# each reduction across lanes, and each one down a product's rows.
START = 2.2e-06
ROUND = 1.6e-08
UNHIDDEN = (8.4e-07, 4.4e-07, 2.7e-08, 3.7e-08)
PRODUCT_WAIT = 1.6e-08
REDUCTION_WAIT = 1.7e-07
COLUMN_WAIT = 9.2e-07

# How much of the lesser kinds of work shows beside the greatest, on a full processor and then for one program alone.
OVERLAP = 0.059
SERIAL = 0.16
# How much of a last, partial wave of programs counts as a whole one.
LAST_WAVE = 0.54
SOFTNESS = 2.3
