"""The constants of the cost model, fitted to kernels timed on an H100. docs/performance.md gives the method."""

# Registers of a thread: a base, then for each element held, each temporary, each element of a computed operand,
# each byte on its way through, and each element of the largest tile.
REGISTERS = (18.46, 0.79, 0.72, 0.82, 0.09, 0.21)
# The slowdown for each unit by which the registers wanted exceed those available.
SPILL = 0.11

# Matrix instructions: the share of the card's rate, and the width at which it halves for a computed or a loaded left.
PEAK = 1.6
COLUMNS = (24.0, 50.0)
# The share left when warp groups split the columns of one tile, and when there are too few rows for a warp group.
SPLIT_COLUMNS = 0.6
SMALL_PRODUCT = 0.18
# In additions, for each element: a computed right operand, by whether a product made it, and a computed left one.
STAGING = (4.6, 0.92)
PROLOGUE = 5.6

# The cost of an operation, without and beside matrix instructions.
ARITHMETIC = 1.4
ARITHMETIC_BESIDE = 0.75
# The cost of any work on tiles of up to two, three, and more lanes, which Triton lays out less well.
RANK = (1.0, 1.1, 6.0)
# The cost of a byte, and the length of run, in bytes, that doubles it.
LOAD = 1.1
OPERAND_LOAD = 0.71
STORE = 2.1
SHORT_RUN = 17.0

# Seconds of waiting: at the start, in each round, for each round's loads by the number of stages (with and without
# products), at each product, each reduction across lanes (within and between warps), each start of an inner loop, and
# each reduction down a product's rows.
START = 6.3e-07
ROUND = 6.5e-09
UNHIDDEN = (1.5e-06, 7e-07, 2.2e-07, 2.1e-07)
UNHIDDEN_ALONE = (3.5e-07, 2.5e-07, 2e-07)
PRODUCT_WAIT = 1.5e-08
REDUCTION_WAIT = (1.3e-07, 5.8e-07)
RESTART = 7.7e-07
COLUMN_WAIT = 8.5e-07

# How much of the lesser kinds of work shows beside the greatest, on a full processor and then for one program alone.
OVERLAP = 0.04
SERIAL = 0.06
# How much of a last, partial wave of programs counts as a whole one.
LAST_WAVE = 0.2
SOFTNESS = 2.4
