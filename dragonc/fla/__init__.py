"""The library's recurrences under the names, arguments and layouts of fla 0.6.2.

Each function returns the output and, if it is asked for, the final state. The chunked and the recurrent one of a
family run the same formula, and the compiler chooses its form from the sizes. Importing them needs no torch, since
`from dragonc import *` must work without it.
"""

from dragonc.fla.delta_rules import (
    chunk_delta_rule,
    chunk_gated_delta_rule,
    chunk_kda,
    chunk_rwkv7,
    fused_recurrent_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
    fused_recurrent_rwkv7,
)
from dragonc.fla.linear_attention import chunk_gla, chunk_simple_gla, fused_recurrent_gla, fused_recurrent_simple_gla

__all__ = [
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_kda",
    "chunk_rwkv7",
    "chunk_simple_gla",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_rwkv7",
    "fused_recurrent_simple_gla",
]
