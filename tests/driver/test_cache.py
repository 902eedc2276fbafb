import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from platformdirs import user_cache_path

import dragonc
from dragonc.backends.triton import H100, TARGETS, emit_module
from dragonc.backends.wgsl import WEBGPU, emit_bundle
from dragonc.cache_folder import cache_root
from dragonc.driver import pipeline
from dragonc.driver.cache import cached, entries
from dragonc.driver.cache.encoding import decode, encode
from dragonc.driver.cache.fingerprint import digest_of_folders
from dragonc.driver.cache.store import EntryStore
from dragonc.driver.options import Options
from dragonc.driver.source import Source
from dragonc.driver.variant import Variant
from dragonc.frontend import load_definitions, parse_definitions
from dragonc.ir.nodes import Apply, Const, Loop
from dragonc.ir.program import SizeFacts
from dragonc.ir.types import DType
from dragonc.kernel_ir.target import ArgumentLayouts
from dragonc.resources import PACKAGE
from tests.support.commands import succeeds
from tests.support.formulas import EXAMPLES

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SQUARE = "op f(x: float[N], k: const = 2) -> (y: float[N]) { y[n] = x[n] ** k }"
DECAYED = """
op decayed(x: float[T, E], gate: float[T]) -> (y: float[T, E], last: float[E]) {
    last[e] = 0.0
    scan t < T {
        last[e] = tanh(gate[t] * last[e] + x[t, e])
        y[t, e] = last[e]
    }
}
"""
KEYS = [f"{number:064x}" for number in range(40)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Turns the cache on, and gives the folder of its entries."""
    monkeypatch.setenv("DRAGONC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("DRAGONC_CACHE_MB")
    return tmp_path / "cache" / "plans"


@pytest.fixture
def misses(folder, monkeypatch):
    """The key of each result that was computed. Such a result is encoded, and none may fail to be."""
    keys, read = [], EntryStore.read
    monkeypatch.setattr(EntryStore, "read", lambda store, key: read(store, key) or keys.append(key))
    monkeypatch.setattr(entries, "EncodingError", ())
    return keys


def counted(key="key"):
    """Whether the cache had to compute."""
    calls = []
    assert cached((key,), lambda: calls.append(1) or "value") == "value"
    return bool(calls)


def test_the_tests_have_a_cache_of_their_own_that_holds_no_plans():
    assert cache_root() != user_cache_path("dragonc")
    assert counted() and counted() and not (cache_root() / "plans").exists()


def test_values_keep_their_types_and_sharing():
    shared = [Variant(DType.BF16, {"N": 3}, frozenset("ab"))]
    atoms = [1, 1.0, True, "1", None, 0.0, -0.0, float("nan"), float("-inf"), 2**70, "\udc80", (1,), (True,)]
    found = decode(encode((atoms, shared, shared, [*shared], H100)))
    assert repr(found[0]) == repr(atoms) and found[4] == H100
    assert found[1] == shared and found[1] is found[2] and found[1] is not found[3]


def test_nodes_of_any_depth_are_interned_again():
    node = Const(1.0)
    for _ in range(5000):
        node = Apply("add", (node, Const(-0.0)))
    assert decode(encode(node)) is node


def test_loops_come_back_fresh_and_stay_related():
    first, second = Loop.fresh("t", 8), Loop.fresh("t", 8)
    loops = (first, second, Loop("chunk", 2, first.serial))
    a, b, chunk = found = decode(encode(loops))
    assert len({first, second, a, b}) == 4 and chunk.serial == a.serial
    assert encode(found) == encode(loops)


@pytest.mark.parametrize("name", ["delta_rule", "gated_linear_attention", "causal_conv"])
@pytest.mark.parametrize("target", [H100, WEBGPU], ids=["triton", "wgsl"])
def test_each_stage_gives_the_same_from_a_decoded_input(name, target):
    source = Source.of(load_definitions(EXAMPLES / f"{name}.dragon")[name]).vjp()
    variant = Variant(DType.F16, dict.fromkeys("BHNDEK", 32))
    program, signature = pipeline.optimised(source, variant), variant.signature(source.signature)
    plans = [pipeline.scheduled(name, each, variant, target) for each in (program, decode(encode(program)))]
    emit = emit_module if target is H100 else emit_bundle
    assert emit(plans[0], signature) == emit(decode(encode(plans[1])), signature)


def test_an_entry_can_name_no_foreign_class():
    with pytest.raises(TypeError, match="not a class of dragonc"):
        decode(b'[["fractions:Fraction"], [1, [0, 0]]]')


@pytest.mark.parametrize("target", ["triton", "wgsl"])
def test_calls_and_training_hit_and_give_the_same_bits(target, misses):
    def step():
        op = dragonc.parse(DECAYED)["decayed"].compile(target)
        x = torch.linspace(-1, 1, 15, device=DEVICE).view(5, 3).requires_grad_()
        y, last = op(x, x[:, 0])
        partly = torch.autograd.grad(last.sum(), x, retain_graph=True)
        return y, *partly, *torch.autograd.grad(y.sum() + last.sum(), x), op(x.detach(), x[:, 1].detach())[0]

    cold = step()
    assert len(misses) > 8
    misses.clear()
    assert all(map(torch.equal, step(), cold)) and not misses


def test_a_cut_from_the_disk_serves_cotangents_that_it_has_not_seen(folder, monkeypatch):
    def training():
        source = Source.of(parse_definitions(DECAYED)["decayed"])
        return pipeline.Training(source, Variant(fixed={"T": 64, "E": 32}), ("x", "gate"), True, H100)

    cold, warm = training(), training()
    monkeypatch.setenv("DRAGONC_CACHE_MB", "0")
    assert warm.kept
    assert encode(warm.backward(("last",)), True) == encode(cold.backward(("last",)), True)


@pytest.mark.parametrize("command", ["explain", "explain --json", "compile", "compile --target wgsl"])
def test_commands_hit_and_print_the_same(command, misses):
    name, *options = command.split()
    arguments = [name, EXAMPLES / "gated_linear_attention.dragon", "--dim", "B=1,H=1,T=4,N=2,D=2", *options]
    cold = succeeds(*arguments)
    assert misses
    misses.clear()
    assert succeeds(*arguments) == cold and not misses


def test_another_process_hits_without_importing_the_scheduler(folder):
    arguments = ["explain", str(EXAMPLES / "layer_norm.dragon"), "--grad", "--dim", "T=8,E=8"]
    cold, written = succeeds(*arguments), set(folder.iterdir())
    command = [sys.executable, "-X", "importtime", "-m", "dragonc.cli", *arguments]
    warm = subprocess.run(command, capture_output=True, text=True, check=True, cwd=PACKAGE.parent)
    assert warm.stdout == cold and set(folder.iterdir()) == written
    assert "dragonc.schedule" not in warm.stderr


def test_a_call_on_triton_leaves_slow_imports_alone():
    script = (
        f"import sys, torch, dragonc; x = torch.ones(4, device={DEVICE!r}, requires_grad=True);"
        f"dragonc.parse({SQUARE!r})['f'].compile('triton')(x).sum().backward();"
        "print([name for name in ('ml_dtypes', 'torch._dynamo', 'sympy', 'rich') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, cwd=PACKAGE.parent) == "[]\n"


def test_the_key_covers_the_program_the_variant_the_target_and_the_compiler(misses, monkeypatch):
    def is_new(text=SQUARE, file="a.dragon", card=H100, **changes):
        misses.clear()
        pipeline.plan(Source.of(parse_definitions(text, file)["f"]), replace(Variant(), **changes), card)
        return len(misses)

    assert is_new() == 2 and not is_new()
    assert is_new(SQUARE.replace("**", "*")) == is_new("\n" + SQUARE) == is_new(file="b.dragon") == 2
    assert is_new(precision=DType.F16) == is_new(fixed={"k": 3}) == is_new(facts=SizeFacts({"N": 8})) == 2
    assert is_new(options=Options(rewrite=False)) == is_new(layouts=ArgumentLayouts(strides={"x": (None,)})) == 2
    # A card's rates choose the forms of scans, so they key the rewritten program too.
    assert is_new(card=TARGETS["sm_80"]) == is_new(card=replace(H100, processors=100)) == 2
    assert is_new(card=replace(H100, shared_bytes=2**17)) == 1
    monkeypatch.setattr(entries, "COMPILER_DIGEST", "another")
    assert is_new() == 2


def test_a_change_to_an_imported_file_is_seen(folder, tmp_path):
    text = 'import "g.dragon"\nop f(x: float[N]) -> (y: float[N]) { y[n] = g(x[n]) }'
    for factor in (2, 3):
        (tmp_path / "g.dragon").write_text(f"fn g(x) = {factor} * x")
        assert dragonc.parse(text, tmp_path / "f.dragon")["f"].compile("wgsl")(np.float32([1])).tolist() == [factor]


def test_the_compilers_digest_follows_names_and_contents_but_not_the_place(tmp_path):
    def digest(place, name, text):
        (tmp_path / place / "__pycache__").mkdir(parents=True)
        (tmp_path / place / "__pycache__" / "code.pyc").write_text(place)
        (tmp_path / place / name).write_text(text)
        return digest_of_folders(tmp_path / place)

    first = digest("a", "prices.toml", "1")
    assert first == digest("b", "prices.toml", "1")
    assert first not in (digest("c", "prices.toml", "2"), digest("d", "other.toml", "1"))


def test_a_warning_comes_every_time(folder):
    text = "op f(table: float[V, D], ids: i32[T]) -> (y: float[T, D]) { y[t, d] = table[ids[t], d] }"
    source = Source.of(parse_definitions(text)["f"]).vjp()
    variant = Variant(fixed={"V": 2**31 + 1, "D": 1, "T": 64}, options=Options(deterministic=True, warn_only=True))
    for _ in range(2):
        with pytest.warns(UserWarning, match="cannot be deterministic"):
            pipeline.plan(source, variant, H100)


def test_no_other_cached_pass_warns():
    """Another would need the care that `pipeline.scheduled` takes of this one."""
    stages = ("autodiff", "rewrite", "ir", "kernel_ir", "schedule", "backends")
    files = [file for stage in stages for file in (PACKAGE / stage).rglob("*.py")]
    assert [file.name for file in files if "warnings" in file.read_text().split()] == ["deterministic.py"]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-3], lambda data: data[:40] + b"?" + data[41:]]
)
def test_a_damaged_entry_is_replaced(folder, damage):
    counted()
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert counted() and not counted()


def test_an_entry_under_another_name_is_not_used(tmp_path):
    store = EntryStore(tmp_path, 10**6)
    store.write(KEYS[0], b"data")
    (tmp_path / KEYS[0]).rename(tmp_path / KEYS[1])
    assert store.read(KEYS[1]) is None


@pytest.mark.parametrize("mode", [0o770, 0o707])
def test_what_others_can_write_is_not_used(folder, mode):
    assert counted() and not counted()
    (file,) = folder.iterdir()
    file.chmod(mode)
    assert counted() and not counted()
    folder.chmod(mode)
    assert counted() and counted("other") and len([*folder.iterdir()]) == 1


def test_another_users_cache_is_not_used(folder, monkeypatch):
    assert counted() and not counted()
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert counted()


@pytest.mark.parametrize("call, code", [("os.replace", errno.ENOSPC), ("tempfile.mkstemp", errno.EROFS)])
def test_a_full_or_read_only_disk_still_gives_hits_and_keeps_no_draft(folder, monkeypatch, call, code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    counted()
    monkeypatch.setattr(call, fail)
    assert not counted() and counted("other") and len([*folder.iterdir()]) == 1


def test_a_folder_that_cannot_be_made_is_no_error(folder):
    folder.parent.write_text("a file")
    assert counted() and counted()


def test_a_size_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("DRAGONC_CACHE_MB", "1G")
    with pytest.raises(dragonc.DragonError, match="DRAGONC_CACHE_MB is '1G'"):
        counted()


def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path):
    store = EntryStore(tmp_path, most_bytes := 100_000)
    (tmp_path / "notes.txt").write_text("mine")
    for age, key in enumerate(KEYS):
        store.write(key, os.urandom(8000))
        os.utime(tmp_path / key, (age, age))
        assert store.read(KEYS[0])
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= most_bytes
    kept = sorted(file.name for file in tmp_path.iterdir())
    assert len(kept) > 10 and kept == [KEYS[0], *KEYS[2 - len(kept) :], "notes.txt"]


def test_readers_see_whole_entries_while_others_write_and_trim(tmp_path):
    def work(rank):
        store, data = EntryStore(tmp_path, 200_000), os.urandom(60_000) + b"end"
        return [store.write(key, data) or store.read(key) for key in KEYS[:5] * 8]

    with ThreadPoolExecutor(4) as pool:
        found = [data for results in pool.map(work, range(4)) for data in results if data is not None]
    assert found and all(len(data) == 60_003 and data.endswith(b"end") for data in found)
    assert not [*Path(tmp_path).glob("*.draft")]
