"""The constants of the cost model, fitted to kernels timed on an H100. docs/performance.md gives the method."""

# Registers of a thread: a base, then for each element held, of all temporaries, of the widest one and of computed
# operands, each byte that a loop moves, each element loaded for arithmetic, and each element of the largest tile.
REGISTERS = (40.42, 0.93, 0.49, 0.67, 0.11, 0.06, 0.52, 0.06)
# The slowdown for each unit by which the registers wanted exceed those at hand.
SPILL = 2.5
# Left to itself, ptxas takes more registers than it needs.
REGISTER_DOUBT = 1.05

# Matrix instructions: the share of the card's rate, and the width at which it halves for a computed or a loaded left.
PEAK = 2.0
COLUMNS = (98.0, 56.0)
# The share left when warp groups split the columns of one tile, and when there are too few rows for a warp group.
SPLIT_COLUMNS = 0.58
SMALL_PRODUCT = 0.15
# In additions, for each element: a computed right operand, by whether a product made it, and a computed left one.
STAGING = (12.0, 4.8)
PROLOGUE = 6.4
BYTE_TRANSPOSE = 20.0

# The cost of an operation, without and beside matrix instructions.
ARITHMETIC = (0.8, 0.72)
# The cost of any work on tiles of up to two, three, and more lanes, which Triton lays out less well.
RANK = (1.0, 1.1, 6.0)
# The cost of a byte, and the length of run, in bytes, that doubles it.
LOAD = 1.0
OPERAND_LOAD = (1.2, 0.86)  # Outside a loop, an operand passes through registers.
STORE = 2.3
SHORT_RUN = 35.0

# Seconds of waiting: at the start, in each round, for each round's loads by the number of stages (with and without
# products), at each product, each reduction across lanes (within and between warps), each start of an inner loop, and
# each reduction down a product's rows.
START = 1.1e-06
ROUND = 1.3e-08
UNHIDDEN = (8.8e-07, 3.9e-07, 9.1e-08, 6.6e-08)
UNHIDDEN_ALONE = (1.4e-7, 5e-8, 3e-8)
PRODUCT_WAIT = 1.4e-08
REDUCTION_WAIT = (8.2e-08, 7.3e-08)
RESTART = 1.2e-06
COLUMN_WAIT = 7.8e-07
# Beside products, for each other tile that is loaded, and each that is stored.
TILE_WAIT = (6.6e-07, 1.8e-08)
# How much longer the wait is for memory than for the cache.
MISS = 1.2

# How much of the lesser kinds of work shows beside the greatest, on a full processor and then for one program alone.
# Each is for a kernel without and with an epilogue.
OVERLAP = (0.11, 0.08)
SERIAL = (0.048, 0.0075)
# The share of each neighbour's work that delays a program.
CROWDING = 0.49
# How much of a last, partial wave of programs counts as a whole one.
LAST_WAVE = 0.58
# Of the maximum of throughput and latency, and of that and memory traffic.
SHARPNESS = (13.0, 4.2)
