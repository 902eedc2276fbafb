"""The constants of the cost model, fitted to kernels timed on an H100. docs/performance.md gives the method."""

# Registers of a thread: a base, then for each element held, of all temporaries, of the widest one and of computed
# operands, each byte that a loop moves, each element loaded for arithmetic, and each element of the largest tile.
REGISTERS = (30.54, 0.94, 0.48, 0.74, 0.18, 0.06, 0.5, 0.15)
# The slowdown for each unit by which the registers wanted exceed those at hand, without and with a set limit.
SPILL = (2.0, 0.4)
# Left to itself, ptxas takes more registers than it needs.
REGISTER_DOUBT = 1.05

# Matrix instructions: the share of the card's rate, and the width at which it halves for a computed or a loaded left.
PEAK = 1.5
COLUMNS = (73.0, 35.0)
# The share left when warp groups split the columns of one tile, and when there are too few rows for a warp group.
SPLIT_COLUMNS = 0.59
SMALL_PRODUCT = 0.15
# In additions, for each element: a computed right operand, by whether a product made it, and a computed left one.
STAGING = (13.0, 4.6)
PROLOGUE = 6.4

# The cost of an operation, without and beside matrix instructions.
ARITHMETIC = (1.2, 0.7)
# The cost of any work on tiles of up to two, three, and more lanes, which Triton lays out less well.
RANK = (1.0, 1.1, 6.0)
# The cost of a byte, and the length of run, in bytes, that doubles it.
LOAD = 0.85
OPERAND_LOAD = 0.85
STORE = 2.5
SHORT_RUN = 29.0

# Seconds of waiting: at the start, in each round, for each round's loads by the number of stages (with and without
# products), at each product, each reduction across lanes (within and between warps), each start of an inner loop, and
# each reduction down a product's rows.
START = 8.9e-07
ROUND = 1.1e-08
UNHIDDEN = (2.4e-06, 7.1e-07, 1.2e-07, 3.7e-08)
UNHIDDEN_ALONE = (4e-7, 1.2e-7, 8e-8)
PRODUCT_WAIT = 1.5e-08
REDUCTION_WAIT = (7.6e-08, 3.8e-07)
RESTART = 1.3e-06
COLUMN_WAIT = 8.2e-07

# How much of the lesser kinds of work shows beside the greatest, on a full processor and then for one program alone.
OVERLAP = 0.086
SERIAL = 0.025
# How much of a last, partial wave of programs counts as a whole one.
LAST_WAVE = 0.58
# Of the maximum of throughput and latency, and of that and memory traffic.
SHARPNESS = (11.0, 2.9)
