import pickle

import pytest

from dragonc.ir.dims import symbol
from dragonc.ir.nodes import Apply, Axis, Compute, Const, Final, Input, Loop, Note, Read, Reduce, Scan, Stack, Step
from dragonc.ir.printer import format_program
from dragonc.ir.program import Output, Program
from dragonc.ir.scalars import apply, guarded
from dragonc.ir.scan_forms import AS_WRITTEN
from dragonc.ir.scatters import as_scatter
from dragonc.ir.scopes import Scopes
from dragonc.ir.tensors import carry_like, compute, filled, read, unfold
from dragonc.ir.traverse import all_tensors, replace, replace_in_body, resize, substitute
from dragonc.ir.types import DType
from dragonc.ir.verify import InvalidIR, verify

N = symbol("N")
i, j = Axis("i", N, 0), Axis("j", N, 0)
x = Input("x", (N, N), DType.F32, None)
loop = Loop.fresh("t", N)
start = filled((N,), 0.0, Note("start"))
state = carry_like(start, loop, 0, "state")
update = compute([i], read(state, [i]) + read(x, [Step(loop), i]), Note("next"))
scan = Scan(loop, False, (state,), (start,), (update,), Note(), AS_WRITTEN, None)


def program_of(tensor, dtype=DType.F32):
    return Program((x,), (Output("y", tensor, dtype),))


def test_copies_transposes_and_constants_are_looked_through():
    assert compute([i, j], read(x, [i, j]), Note()) is x
    assert compute([i, j], read(x, [i, j]), Note(), keep=True) is not x
    assert read(compute([i, j], read(x, [j, i]), Note()), [i + 1, j]) is read(x, [j, i + 1])
    assert read(start, [i]) is Const(0.0)


def test_an_inlined_read_keeps_its_guard():
    plus_one = compute([i], read(x, [i, i]) + 1, Note())
    assert unfold(Read(plus_one, (j - 1,))) is guarded(apply("le", 0, j - 1), read(x, [j - 1, j - 1]) + 1)


def test_substitution_is_simultaneous():
    assert substitute(read(x, [i, j]), {i: j, j: i}) is read(x, [j, i])


def test_resizing_keeps_axes_apart():
    a, b = Axis("i", N, 0), Axis("i", symbol("M"), 0)
    (tensor,) = resize([Compute((a, b), a - b, Note(), False)], {"N": 3, "M": 3})
    assert tensor.shape == (3, 3)
    assert len(tensor.body.free) == 2


def test_long_chains_do_not_recurse():
    tensor = x
    for _ in range(3000):
        tensor = compute([i, j], read(tensor, [i, j]) + 1, Note())
    other = Input("other", (N, N), DType.F32, None)
    assert all_tensors(replace([tensor], {x: other}))[0] is other


def test_nodes_are_interned_again_when_unpickled():
    assert pickle.loads(pickle.dumps(Stack(scan, update))) is Stack(scan, update)


def test_a_scans_results_close_its_loop():
    assert update.loops == {loop}
    assert not Final(scan, 0).loops
    mixed = compute([i], read(Final(scan, 0), [i]) * Step(loop), Note())
    assert replace_in_body([mixed], loop, {Step(loop): Const(2)})[0].body is read(Final(scan, 0), [i]) * 2


def test_results_of_a_scan_share_a_run_unless_one_reads_another():
    final, stack = Final(scan, 0), Stack(scan, update)
    later = Stack(scan, compute([i], read(state, [i]) * read(final, [i]), Note()))
    assert Scopes().runs([final, stack, later]) == [[start], [x], [final, stack], [later]]
    assert Scopes().body(loop, [update]) == [state, update]


def test_the_spelling_of_a_scatter():
    body = guarded(apply("eq", i, j // 2), read(x, [j, j]))
    scatter = as_scatter(Reduce("sum", (i,), (j,), body, Note()))
    assert (scatter.over, scatter.indices, scatter.body) == ((j,), (j // 2,), read(x, [j, j]))
    assert as_scatter(Reduce("max", (i,), (j,), body, Note())) is None


def test_the_printer_is_close_to_the_source():
    total = Reduce("sum", (i,), (j,), read(x, [i, j]) * 2, Note("total"))
    lines = ["input x: f32[N, N]", "total[i < N] = sum[j < N]((x[i, j] * 2.0))", "output y: f32[N] = total"]
    assert format_program(program_of(total)).splitlines() == lines


@pytest.mark.parametrize(
    "tensor, fault",
    [
        (Compute((i,), read(x, [i, j]), Note(), False), "not bound"),
        (Compute((i, i), read(x, [i, i]), Note(), False), "bound twice"),
        (Compute((i,), Read(x, (i,)), Note(), False), "one integer index"),
        (Compute((i,), Apply("add", (i, Const(1.0))), Note(), False), "wrong operands"),
        (Input("z", (), DType.F32, None), "not an input"),
        (update, "inside of a scan"),
        (filled((N,), 1, Note()), "not of the kind"),
        (Final(Scan(loop, False, (state,), (start,), (x,), Note(), AS_WRITTEN, None), 0), "changes its shape"),
    ],
)
def test_the_verifier_names_each_fault(tensor, fault):
    verify(program_of(Stack(scan, update)))
    with pytest.raises(InvalidIR, match=fault):
        verify(program_of(tensor))
