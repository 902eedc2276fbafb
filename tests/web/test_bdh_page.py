import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.support.formulas import EXAMPLES

sys.path.insert(0, str(EXAMPLES / "bdh"))

from export import export, quantize_columns
from reference import Reference
from weights import Config

CONFIG = Config(layers=2, width=16, heads=2, neurons=16, dropout=0.0)
TEXT = list("Café".encode())

LOGITS = """async (tokens) => {
    const model = await (await import("./model.js")).Model.load();
    await model.feed(0);
    model.reset();
    const rows = [];
    for (const token of tokens) rows.push([...(await model.feed(token))]);
    return rows;
}"""


@pytest.fixture(scope="module", params=["f32", "int8"])
def exported(request, tmp_path_factory, url_of):
    """The page's address, and a PyTorch model with the weights that the page holds."""
    folder, int8 = tmp_path_factory.mktemp("bdh"), request.param == "int8"
    torch.manual_seed(0)
    model = Reference(CONFIG).requires_grad_(False)
    save_file(model.state_dict(), folder / "bdh.safetensors")
    export(folder / "bdh.safetensors", folder / "page", int8, CONFIG.layers)
    for weights in (model.encoder, model.encoder_v, model.decoder.view(CONFIG.heads, -1, CONFIG.width)) if int8 else ():
        codes, scales = map(torch.from_numpy, quantize_columns(weights.numpy()))
        assert (codes * scales[:, None] - weights).abs().max() < weights.abs().max() / 250
        weights.copy_(codes * scales[:, None])
    return url_of(folder / "page"), model.double()


@pytest.fixture
def page(browser):
    page = browser.new_page()
    page.set_default_timeout(120_000)
    yield page
    page.close()


def test_logits_match_pytorch(exported, page):
    url, model = exported
    page.goto(url + "model.js")
    logits = torch.tensor(page.evaluate(LOGITS, TEXT), dtype=torch.float64)
    torch.testing.assert_close(logits, model(torch.tensor([TEXT]))[0], rtol=1e-4, atol=1e-4)


def test_the_page_generates_what_pytorch_does(exported, page):
    url, model = exported
    page.goto(url)
    page.wait_for_selector("#speed:not(:empty)")
    page.dispatch_event("[name=stop]", "click")
    for field, value in {"prompt": "Café", "count": "4", "temperature": "0"}.items():
        page.fill(f"[name={field}]", value)
    page.click("[name=go]")
    page.wait_for_selector("[name=go]:enabled")

    tokens = list(TEXT)
    for _ in range(4):
        tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
    assert page.text_content("#generated") == bytes(tokens[len(TEXT) :]).decode(errors="replace")
    assert page.text_content("#speed").endswith("tokens per second")


def test_a_browser_without_webgpu_is_told_so(exported, page):
    page.add_init_script("delete Navigator.prototype.gpu")
    page.goto(exported[0])
    assert page.text_content("#status.fault").startswith("This browser has no WebGPU.")
    assert page.is_disabled("[name=go]")
