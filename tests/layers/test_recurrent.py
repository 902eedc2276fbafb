import numpy as np
import pytest
import torch

import dragonc
from dragonc.driver import pipeline
from dragonc.driver.source import Source
from dragonc.frontend import load_definitions
from dragonc.frontend.library import library_file, library_ops
from tests.support.formulas import Case, assert_matches, check
from tests.support.plans import variant_of
from tests.support.recurrent_layers import FORMULAS, by_documents, draw

each_layer = pytest.mark.parametrize("layer", FORMULAS)


@pytest.fixture
def targets(request):
    """The other tests run these forms on the back ends, where each takes many seconds to plan."""
    return ["interp", "triton", "wgsl"] if request.config.getoption("--all-recurrences") else ["interp"]


def case_of(name, arguments, formula):
    arrays = {key: x.numpy() if torch.is_tensor(x) else x for key, x in arguments.items()}
    wrt = tuple(key for key, x in arrays.items() if isinstance(x, np.ndarray) and x.dtype == np.float32)
    return Case(name, arrays, formula, wrt, library_file(library_ops()[name]).read_text())


@each_layer
def test_a_batch_matches_its_formula(layer, targets):
    tokens, others = draw(layer, T=70)
    for target in targets:
        check(case_of(layer, tokens | others, FORMULAS[layer]), target, scans="chunked")


@each_layer
def test_packed_documents_match_the_formula_on_each(layer, targets):
    tokens, others = draw(layer, B=1, T=75, states=3)

    def formula(offsets, **given):
        own = {name: given.pop(name)[None] for name in tokens}
        y, state = by_documents(FORMULAS[layer], offsets, own, **given)
        return y[0], state

    arguments = {name: x[0] for name, x in tokens.items()} | others | {"offsets": torch.tensor([0, 1, 70, 75])}
    for target in targets:
        check(case_of(f"{layer}_packed", arguments, formula), target, scans="chunked")


@each_layer
def test_steps_in_a_pool_continue_the_sequence(layer, target):
    tokens, others = draw(layer, B=3, T=2)
    y, state = FORMULAS[layer](**tokens, **others)
    start, slot = others.pop("start"), torch.tensor([3, 0, -1], dtype=torch.int32)
    pool = torch.ones(4, *start.shape[1:])
    pool[slot[:2]] = start[:2]
    step = getattr(dragonc.layers, f"{layer}_step").compile(target)
    for t in range(2):
        found = step(**{name: x[:, t] for name, x in tokens.items()}, **others, slot=slot, pool=pool)
        assert_matches("y", found[:2], y[:2, t].double(), 1e-4)
    assert_matches("pool", pool[slot[:2]], state[:2].double(), 1e-4)
    assert (pool[1:3] == 1).all()


@each_layer
@pytest.mark.parametrize("suffix", ["", "_packed"])
def test_real_sizes_get_a_parallel_form(layer, suffix):
    definition = load_definitions(f"dragonc:{layer}")[layer + suffix]
    sizes = {"B": 4, "T": 4096, "H": 32, "G": 16, "K": 16 if layer == "mamba" else 128, "V": 128, "E": 2048, "N": 8}
    forms = dict(pipeline.forms_of_scans(Source.of(definition), variant_of(definition, sizes)))
    (form,) = [text for note, text in forms.items() if note.name == "t"]
    assert form.startswith("element-wise" if layer == "mamba" else "chunked"), form
