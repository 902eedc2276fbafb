"""What Triton's compiler makes of the kernels, for GPUs that are not here. `--all-cards` compiles the whole matrix."""

import os
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from unittest.mock import patch

import pytest
import triton
from torch.torch_version import TorchVersion

from dragonc.backends.triton import H100, TARGETS, Card
from dragonc.backends.triton.cost import specialised
from dragonc.frontend import standard_definitions
from dragonc.ir.types import DType, Kind
from tests.differential.offline import check_offline
from tests.differential.programs import Case
from tests.support.gluon import HOPPER, warps_specialised
from tests.support.offline import (
    bound_arguments,
    clobbered_operands,
    compile_plans,
    early_uses,
    hazards,
    overlaid_descriptors,
    overwritten_operands,
    unset_descriptors,
)
from tests.support.plans import (
    BESIDE_PRODUCTS,
    PER_HEAD_PROJECTION,
    forward_plan,
    gradient_plan,
    scan_over_rows,
    training_plans,
)
from tests.support.specialised_ops import OPS
from tests.support.tiles import sum_of_broadcasts

PROJECTION = {"B": 8, "H": 4, "T": 512, "E": 256, "N": 8192}
EXPERTS = {"M": 1, "K": 8, "X": 64, "O": 1536, "I": 4096}
ATTENTION = {"B": 4, "H": 8, "T": 4096, "N": 64, "D": 64}
SIZES = {
    "row_l1_attention": ATTENTION,
    "recurrent_attention": {"B": 4, "H": 16, "T": 8192, "N": 128, "D": 128},
    **dict.fromkeys(("selected_affine", "selected_pair_u4", "selected_pair_u8"), EXPERTS),
}
# Each card, each kind of kernel, and the least shared memory for the largest tiles.
USUAL_BUILDS = {
    "relu_lowrank-gradient-sm_89-known",
    "packed_lowrank-forward-sm_80-unknown",
    "row_l1_attention-forward-gfx942-known",
    "recurrent_attention-forward-sm_89-known",
    "selected_pair_u4-forward-gfx942-unknown",
    "quantize_pack-forward-sm_90-unknown",
    "recurrent_attention-forward-sm_100-known",
    "row_l1_attention-forward-sm_120-known",
}


@pytest.fixture(scope="module")
def offline():
    """Calls a function in a process where Triton compiles and does not interpret."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        with patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()
        yield lambda function, *arguments, **options: pool.submit(function, *arguments, **options).result()


def builds():
    for name, definition in standard_definitions().items():
        differentiable = any(result.dtype.kind is Kind.FLOAT for result in definition.signature.results)
        for direction, make in [("forward", forward_plan), ("gradient", gradient_plan)][: 1 + differentiable]:
            for card in TARGETS:
                for knowledge, sizes in (("known", SIZES.get(name, PROJECTION)), ("unknown", {})):
                    yield f"{name}-{direction}-{card}-{knowledge}", (partial(make, name, sizes), TARGETS[card])


BUILDS = dict(builds())


def pytest_generate_tests(metafunc):
    if "build" in metafunc.fixturenames:
        metafunc.parametrize("build", list(BUILDS) if metafunc.config.option.all_cards else sorted(USUAL_BUILDS))


def test_kernels_fit_the_shared_memory_of_their_card(build, offline):
    make_plan, card = BUILDS[build]
    kernels = offline(compile_plans, make_plan, card)
    assert kernels
    assert [(kernel.name, kernel.shared_bytes) for kernel in kernels if kernel.shared_bytes > card.shared_bytes] == []
    assert max(kernel.tensor_columns for kernel in kernels) <= card.tensor_columns


def spilled_bytes(kernel):
    return int(re.search(r"STACK:(\d+)", kernel.sass)[1])


def test_a_projection_is_one_kernel_on_the_tensor_cores(offline):
    make_plan = partial(forward_plan, "relu_lowrank", PROJECTION, shared=True)
    (kernel,) = offline(compile_plans, make_plan, H100, listing=True)
    assert re.search(r"wgmma\.mma_async\S*\.f32\.bf16\.bf16", kernel.ptx)
    assert spilled_bytes(kernel) == 0


@pytest.mark.parametrize("op", ["int8_lowrank", "packed_lowrank", "packed_lowrank_from_float", "packed_decoder_tail"])
def test_integer_products_use_the_int8_tensor_cores(op, offline):
    kernels = offline(compile_plans, partial(forward_plan, op, PROJECTION, shared=True), H100, listing=True)
    assert any(re.search(r"wgmma\.mma_async\S*\.s32\.s8\.s8", kernel.ptx) for kernel in kernels)
    assert not any(map(spilled_bytes, kernels))


@pytest.mark.parametrize(
    "op, sizes",
    [
        ("softmax_attention:causal_attention", ATTENTION),
        ("softmax_attention:windowed_attention", ATTENTION),
        ("row_l1_attention", {"N": 64, "D": 64}),
        ("decoder_tail", {"E": 256}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_product_is_read_early_after_a_loop_that_may_be_empty(op, sizes, offline):
    kernels = offline(compile_plans, partial(forward_plan, op, sizes), H100, listing=True)
    assert any("HGMMA" in kernel.sass for kernel in kernels)
    assert [read for kernel in kernels for read in early_uses(kernel.sass)] == []


def test_a_tma_tile_with_an_axis_between_its_sides_stays_in_shared_memory(offline):
    make_plan = partial(forward_plan, PER_HEAD_PROJECTION, {"T": 8192, "H": 8, "E": 1024, "N": 1024})
    (kernel,) = offline(compile_plans, make_plan, H100, listing=True)
    assert "HGMMA" in kernel.sass and hazards(kernel) == {}
    assert "local_load" not in kernel.ttgir


def specialised_kernels(name, seed):
    source, sizes = OPS[name]
    with warps_specialised(seed):
        return compile_plans(partial(gradient_plan if seed else forward_plan, source, sizes), HOPPER, listing=True)


@pytest.mark.parametrize(("name", "seed"), [("turned", 0), ("scaled_operand", 0), ("gate", 0), ("gqa", 1)])
def test_specialised_warps_compile_without_a_known_fault(name, seed, offline):
    kernels = offline(specialised_kernels, name, seed)
    assert any("setmaxnreg" in kernel.ptx for kernel in kernels)
    assert all(kernel.shared_bytes <= H100.shared_bytes for kernel in kernels)
    assert not any(map(hazards, kernels))


def test_a_deferred_product_neither_spills_nor_meets_a_known_fault(offline):
    make_plan = partial(forward_plan, "benchmarks/dense:gqa", {"B": 2, "H": 32, "G": 8, "T": 8192, "N": 128})
    assert make_plan(HOPPER).launches[0].kernel.defers_products
    (kernel,) = offline(compile_plans, make_plan, HOPPER, listing=True)
    assert hazards(kernel) == {} and "STL" not in kernel.sass


def held_operand_hazards():
    """With these tiles, ptxas 12.8 gives the registers of the queries to the weights unless it is kept from that."""

    def wanted(card, work):
        fits = {product[:3] for product in work.products} == {(256, 64, 64)}
        return [price._replace(seconds=1e-9) for price in prices(card, work) if fits and price.holds_operands]

    prices = specialised.specialised_prices
    card = replace(HOPPER, scalar_rate=HOPPER.scalar_rate * 4)
    with patch.object(Card, "specialised_prices", wanted):
        (kernel,) = compile_plans(partial(forward_plan, "row_l1_attention", ATTENTION), card, listing=True)
    return "pmevent" in kernel.ptx, hazards(kernel)


def test_an_operand_that_is_held_in_registers_survives_a_second_product(offline):
    assert offline(held_operand_hazards) == (True, {})


def test_a_write_to_a_held_operand_is_found():
    loop = ["HGMMA.64x64x16.F32.BF16 R56, R152, gdesc[UR12], RZ", "FMUL R{}, R84, 0.125", "@P0 BRA 0x0"]
    listing = "".join(f"/*{16 * place:04x}*/ {text};" for place, text in enumerate(loop))
    assert clobbered_operands(listing.format(153)) and not clobbered_operands(listing.format(156))


TWO_PRODUCTS = """op main(a: float[T, N], b: float[T, N], u: float[E, N], w: float[E, N]) -> (y: float[T, E]) {
    y[t, e] = sum[n](a[t, n] * u[e, n] + b[t, n] * w[e, n])
}"""
TWO_PRODUCTS_PLAN = partial(forward_plan, TWO_PRODUCTS, {"T": 8192, "E": 1024, "N": 1024})


@pytest.mark.parametrize("planned_for", ["sm_90", "sm_100"])
def test_two_products_share_an_accumulator_on_blackwell(planned_for, offline):
    (kernel,) = offline(compile_plans, TWO_PRODUCTS_PLAN, TARGETS["sm_100"], 16, True, TARGETS[planned_for])
    assert "tc_gen5_mma" in kernel.ttgir and kernel.stages > 1 and hazards(kernel) == {}


def compile_unguarded(make_plan, card):
    with patch("dragonc.backends.triton.emit.kernel.shares_an_accumulator", return_value=False):
        return compile_plans(make_plan, card, listing=True, planned_for=H100)


def test_a_stale_accumulator_would_be_noticed(offline):
    (kernel,) = offline(compile_unguarded, TWO_PRODUCTS_PLAN, TARGETS["sm_100"])
    assert ("stale accumulators" in hazards(kernel)) == (TorchVersion(triton.__version__) < "3.9")


def test_the_guard_for_blackwell_costs_hopper_nothing(offline):
    (guarded,) = offline(compile_plans, TWO_PRODUCTS_PLAN, H100, listing=True)
    (plain,) = offline(compile_unguarded, TWO_PRODUCTS_PLAN, H100)
    assert "disallow_acc_multi_buffer" in guarded.ttgir and guarded.sass == plain.sass


def test_a_loop_waits_for_no_load_of_its_own_iteration(offline):
    make_plan = partial(forward_plan, BESIDE_PRODUCTS["matrix"], {"T": 16384, "S": 4096, "N": 64})
    (kernel,) = offline(compile_plans, make_plan, H100, listing=True)
    loop = kernel.ttgir[kernel.ttgir.index("scf.for") : kernel.ttgir.rindex("scf.yield")]
    assert "warp_group_dot" in loop and not re.search(r"tt\.(descriptor_)?load", loop) and hazards(kernel) == {}


def test_a_computed_left_operand_is_counted_in_shared_memory(offline):
    op = """op main(a: f32[N, N], x: f32[N, N]) -> (y: float[N, N]) {
        top[i] = max[k](a[i, k])
        e[i, k] = exp(a[i, k] - top[i])
        z[i] = sum[k](e[i, k])
        y[i, j] = sum[k](e[i, k] / z[i] * x[k, j])
    }"""
    kernels = offline(compile_plans, partial(gradient_plan, op, {"N": 1000}), H100)
    assert max(kernel.shared_bytes for kernel in kernels) <= H100.shared_bytes


def test_an_early_read_would_be_noticed():
    product, wait = "HGMMA.64x64x16.F32.BF16 R24, gdesc[UR4], R24, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x0"
    read = "FMUL R3, R55, 0.5"
    early, late = (
        "".join(f"/*0010*/ {line};" for line in order) for order in ([product, read, wait], [product, wait, read])
    )
    assert (early_uses(early), early_uses(late)) == ([read], [])


def test_an_operand_that_is_also_summed_outlives_its_product(offline):
    op = """op main(x: float[T, E], w: float[E, N]) -> (y: float[T, N]) {
        y[t, n] = sum[e](x[t, e] * w[e, n]) * rsqrt(sum[e](x[t, e] * x[t, e]))
    }"""
    (kernel,) = offline(compile_plans, partial(forward_plan, op, {"T": 4096, "E": 1024, "N": 256}), H100, listing=True)
    assert "warp_group_dot " in kernel.ttgir and kernel.stages > 1
    assert overwritten_operands(kernel.ttgir, kernel.stages) == []


def test_an_overwritten_operand_would_be_noticed():
    loop = """%x = ttg.local_alloc : () -> !ttg.memdesc<1x64x64xbf16>
        %tile = ttg.memdesc_index %x[%round]
        %y = ttng.warp_group_dot %tile, %w, %total
        %done = ttng.warp_group_dot_wait %y {{pendings = {} : i32}}
        %token = ttg.async_copy_global_to_local %pointers, %tile"""
    assert [overwritten_operands(loop.format(pending), 2) for pending in (1, 0)] == [["%y"], []]


def test_no_narrow_operand_takes_over_the_place_of_another(offline):
    sizes = {"B": 2, "H": 3, "T": 203, "N": 141, "D": 53}
    make_plans = partial(training_plans, "row_l1_attention", sizes, ("q", "v", "slopes"))
    kernels = offline(compile_plans, make_plans, H100, listing=True)
    assert [found for k in kernels for found in overlaid_descriptors(k.ptx) + unset_descriptors(k.sass)] == []


def test_no_narrow_operand_takes_over_a_place_in_a_loop_that_a_window_trims(offline):
    op = """op main(q: float[H, T, 4], k: float[H, T, 4], v: f32[H, T, D]) -> (y: float[H, T, D]) {
        a[h, t, s < T] = where(s <= t and t - s < 19,
            sum[n < 4](q[h, t, n] * k[h, minimum(s + 1, T - 1), n + 1 - 2 * (n % 2)]), -inf)
        top[h, t] = max[s](a[h, t, s])
        e[h, t, s] = exp(a[h, t, s] - top[h, t])
        z[h, t] = sum[s](e[h, t, s])
        y[h, t, d] = sum[s](e[h, t, s] / z[h, t] * v[h, s, d - 1])
    }"""
    kernels = offline(compile_plans, partial(forward_plan, op, {}), H100, listing=True)
    assert any("mma" in kernel.ptx for kernel in kernels) and not any(map(hazards, kernels))


def test_a_lost_address_would_be_noticed():
    wide, narrow = "or.b64 %rd2, %rd1, 4611686293305294848;", "add.s64 %rd3, %rd1, -9223371899415822272;"
    assert (overlaid_descriptors(wide + narrow), overlaid_descriptors(narrow)) == (["%rd1"], [])
    define, use = "/*0010*/ UMOV UR4, 0x400;", "/*0020*/ UIADD3 UR6, UP0, UR4, 0x40, URZ;"
    assert (len(unset_descriptors(use + define)), unset_descriptors(define + use)) == (1, [])


@pytest.mark.parametrize(
    "update", ["s[i] * sum[k](x[t, i, k])", "0.9 * s[i] + sum[k](x[t, i, k])", "max[k](x[t, i, k]) - s[i]"]
)
def test_a_state_is_not_taken_for_a_running_total(update, offline):
    make_plan = partial(forward_plan, scan_over_rows(update), {"T": 6, "N": 16384, "K": 64}, precision=DType.F32)
    (kernel,) = offline(compile_plans, make_plan, H100, listing=True)
    assert "axis = 1" in kernel.ttgir and "tt.reshape" not in kernel.ttgir


@pytest.mark.parametrize("summed", ["i", "k", "j"])
def test_a_sum_over_a_tile_of_products_is_no_matrix_product(summed, offline):
    (kernel,) = offline(compile_plans, partial(sum_of_broadcasts, summed), H100, listing=True)
    assert "tt.reduce" in kernel.ttgir and "mma" not in kernel.ptx


def test_a_gradient_may_be_scattered_wholly_out_of_range(offline):
    op = "op main(x: float[2], w: float[2]) -> (y: float[2]) { y[i] = x[(16 - i) + i] * w[i] }"
    kernels = offline(compile_plans, partial(gradient_plan, op, {}), H100)
    assert any("d_x" in kernel.name for kernel in kernels)


def test_the_offline_search_compiles_both_passes_for_each_card(offline):
    case = Case("op main(x: float[N]) -> (y: float[N]) { y[i] = tanh(x[i]) }", ("y",), {"N": 70}, {"x": None})
    assert offline(check_offline, case, ["sm_90", "gfx942"]) == 4


def test_a_run_time_size_of_one_is_a_python_number_in_the_kernel(offline):
    op = """op main(x: float[H|1, T], w: float[H, S]) -> (y: float[H, T], n: i32) {
        y[h, t] = sum[s](where(s <= t + S - T, x[h, t] * w[h, s], 0.0)) / sqrt(S) + (T - S) // H + T % S + 2.0 ** H
        n = maximum(T, S) + abs(T - 3) + i8(H) + (not T < S) + where(T == S, 1, T) + sign(S - 2)
    }"""
    assert offline(compile_plans, partial(forward_plan, op, {}), H100, size=1)


def test_parameters_may_have_the_names_that_triton_uses_to_launch(offline):
    names = ["params", "options", "backend", "specialization", "specialize_impl", "num_warps", "num_stages", "debug"]
    parameters, terms = ", ".join(f"{name}: f32" for name in names), " + ".join(names)
    op = f"op main({parameters}) -> (grid: f32) {{ grid = {terms} }}"
    assert offline(bound_arguments, partial(forward_plan, op, {})) == len(names) + 1
