"""The constants of the cost model, fitted to kernels timed on an H100. docs/performance.md gives the method.

Unless its comment says otherwise, a pair is for kernels without and with matrix products.
"""

# Registers of a thread, without and with pointers to step in a loop.
BASE_REGISTERS = (20.7, 25.0)
# More for each element held, of all temporaries, of the widest one, of the largest tile and of computed operands; for
# each byte that a loop moves by pointers; for each element that is loaded for arithmetic in loops, outside them, and
# by pointers; for each that is stored beyond one tile, or swapped; and for each operation outside and inside loops.
REGISTERS = (1.0, 0.578, 0.453, 0.0658, 0.237, 0.0654, 0.277, 0.251, 0.022, 0.296, 0.799, 0.0214, 0.042)
# The slowdown for each unit by which the registers wanted exceed this share of those at hand.
SPILL = (2.5, 0.8)
SPILL_ONSET = (0.95, 0.813)
# The same slowdown for each word that a compiled kernel does spill.
SPILLED_WORD = 0.005
# Left to itself, ptxas takes more registers than it needs.
REGISTER_DOUBT = 1.05
# The same slowdown where a limit on registers makes room for one more program.
SQUEEZE = 0.36
SQUEEZE_ONSET = 0.745

# Matrix instructions: the share of the card's rate, and the width at which it halves for a computed or a loaded left.
PEAK = 1.76
COLUMNS = (43.5, 57.0)
# The share left when warp groups split the columns of one tile, and when there are too few rows for a warp group.
SPLIT_COLUMNS = 0.409
SMALL_PRODUCT = 0.15
# In additions, for each element: a computed right operand, by whether a product made it, and a computed left one.
STAGING = (7.89, 1.98)
PROLOGUE = 1.27
BYTE_TRANSPOSE = 20.0
SWAP = 4.45
# The same for a reduction that threads must share.
EXCHANGE = 100.0

# The cost of an operation.
ARITHMETIC = (0.8, 0.882)
# The cost of any work on tiles of up to two, three, and more lanes, which Triton lays out less well.
RANK = (1.0, 1.1, 6.0)
# The cost of a byte that is loaded or stored in a kernel without products.
ACCESS_ALONE = (1.0, 2.3)
# Beside products, by pointers and as a TMA tile; and what a crosswise tile adds, outside and inside loops.
LOAD = (1.34, 1.17)
STORE = (1.96, 1.69)
CROSSWISE = (0.0466, 0.0504)
# For an operand: outside a loop, where it passes through registers; inside one; and as a TMA tile.
OPERAND_LOAD = (1.63, 0.833, 0.836)
# The length of run, in bytes, that doubles a byte's cost: without products, beside them, and in a TMA tile.
SHORT_RUN = (35.0, 30.2, 23.6)

# How many times as much a byte costs by pointers that are not aligned: without products, beside them, as an operand.
UNALIGNED = (2.26, 1.5, 4.0)
# And how many times more where its elements lie apart, in a tile of three lanes or more.
SCATTERED = 1.64
# The warps on a processor whose loops, without products or unrolling, keep enough loads under way to fill the bus.
SATURATING_WARPS = 8.47
# The bytes that stay in the cache until a program loads them again.
CACHED_BYTES = 2.4e07

# Seconds of waiting. At the start, and in each iteration.
START = (1.1e-06, 1.02e-06)
ITERATION = (1.3e-08, 6.51e-09)
# For each iteration's loads, by the number of stages with products, and by the steps unrolled without.
UNHIDDEN = (3.89e-07, 1.28e-07, 5.29e-08, 3.22e-08)
UNHIDDEN_ALONE = (1.4e-07, 5e-08, 3e-08, 1.8e-08, 1.1e-08)
# At each product, by how many of its operands are computed.
PRODUCT_WAIT = (4.29e-09, 1.6e-08, 1.38e-07)
# At each reduction across lanes (within a warp, between warps, beside products), each start of an inner loop, and
# each reduction down a product's rows.
REDUCTION_WAIT = (6.12e-08, 1.04e-07, 8.2e-08)
RESTART = 2.2e-06
COLUMN_WAIT = 8.05e-07
# Beside products, for each other tile that is loaded, and each that is stored.
TILE_WAIT = (5.74e-07, 5.77e-08)
# For each TMA tile that a loop moves, by whether it is an operand.
TMA_WAIT = (2.58e-08, 5.72e-09)
# How much longer the wait is for memory than for the cache.
MISS = (1.2, 4.62)

# How much of the lesser kinds of work shows beside the greatest on a full processor, without products, with them, and
# with an epilogue after them.
OVERLAP = (0.11, 0.218, 0.00769)
# The same of products and arithmetic for one program alone, each with up to four warps and with more.
SERIAL = (1.03, 0.817, 0.802, 0.885)
# How much of the traffic outside all loops adds to the time of one program.
EPILOGUE = 0.747
# The shares of its memory traffic, products and arithmetic that a launch with an epilogue or a prologue takes in turn.
IN_TURN = (1.02, 0.44, 0.491)
# The share of each neighbour's work that delays a program.
CROWDING = (0.49, 0.449)
# How much of a last, partial wave of programs counts as a whole one.
LAST_WAVE = (0.58, 0.727)
# Of the maximum of throughput and latency, and of that and memory traffic.
SHARPNESS = (13.0, 22.6)
MEMORY_SHARPNESS = (4.2, 3.79)
