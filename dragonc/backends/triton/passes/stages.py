
from dragonc.kernel_ir.kernel import *
MODE=["last"]
def sums_by_halves(kernel, order, axis):
    kinds = {type(s) for s in all_statements(kernel.body)}
    if MODE[0] == "none" or (MODE[0] == "last" and axis < len(order) - 1): return False
    if MODE[0] == "mid" and axis == len(order) - 1: return False
    return (LaneScan in kinds and len(order) > 2 and axis > 0 and order[axis].size <= 32 and Barrier not in kinds and (MODE[0] != "last" or any(isinstance(s, LaneScan) and s.reverse for s in all_statements(kernel.body)))) or (Barrier in kinds and len(order) > 1 and order[axis].size <= 128)
