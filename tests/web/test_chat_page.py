"""The chat page of examples/llm in Chromium, on a tiny model."""

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from dragonc import DragonError
from examples.llm.export import export
from tests.support.llama import reference_logits, save_tiny_model

COUNT = 4
STATUSES = """window.statuses = [];
new MutationObserver((changes) => {
    for (const { target, addedNodes } of changes) if (target.id === "status") statuses.push(addedNodes[0].data);
}).observe(document, { childList: true, subtree: true });"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Four bits hold its weights exactly, so transformers is the reference for both formats."""
    folder = save_tiny_model(tmp_path_factory.mktemp("llama"))
    tensors = load_file(folder / "model.safetensors")
    for weights in (tensor for tensor in tensors.values() if tensor.ndim == 2):
        weights.copy_((weights * 32).round().clamp(-8, 7) / 32)
        weights[:, ::32], weights[:, 1::32] = -8 / 32, 7 / 32
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def site(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    export(str(model), folder, int4=True, count=COUNT, top_k=4)
    return folder


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 360, "height": 640}) as page:
        page.set_default_timeout(300_000)
        yield page


def greedy_answer(model, messages):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    for _ in range(COUNT):
        tokens.append(int(reference_logits(model, tokens)[-1].argmax()))
    return tokenizer.decode(tokens[-COUNT:], skip_special_tokens=True).rstrip("\ufffd")


def say(page, text):
    page.fill("[name=message]", text)
    page.press("[name=message]", "Enter")
    page.wait_for_selector("[name=send]:enabled")


def test_the_page_answers_as_transformers_does(model, site, page, url_of):
    page.add_init_script(STATUSES)
    page.goto(url_of(site))
    page.wait_for_selector("[name=send]:enabled, .fault")
    assert page.text_content("#status") == "Ready"
    page.fill("[name=temperature]", "0")
    messages = []
    for text in ("<b>Café</b> & " + "w" * 24, "More"):
        say(page, text)
        messages.append({"role": "user", "content": text})
        messages.append({"role": "assistant", "content": greedy_answer(model, messages)})
        assert messages[-1]["content"]
        assert page.locator("#log p").all_text_contents() == [message["content"] for message in messages]
    assert page.text_content("#status").endswith("tokens per second")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    statuses = page.evaluate("statuses")
    assert any(status.startswith("Loading the weights") for status in statuses)
    counts = [status.removeprefix("Reading the prompt: ") for status in statuses if "prompt" in status]
    assert counts[:3] == ["0 of 56 tokens", "32 of 56 tokens", "56 of 56 tokens"]
    assert len(counts) == 5, "the second turn reads one piece, since the first is cached"

    messages = [*messages[2:], {"role": "user", "content": "y" * 40}]
    say(page, messages[-1]["content"])
    assert page.text_content("#log p:last-child") == greedy_answer(model, messages), "the first turn is forgotten"

    say(page, "x" * 200)
    assert page.text_content(".fault") == "That takes 218 tokens, and only 128 fit."
    assert page.input_value("[name=message]") == "x" * 200

    page.fill("[name=message]", "Again")
    page.evaluate("form.clear.click(), form.send.click(), form.stop.click()")
    page.wait_for_selector("[name=send]:enabled")
    assert page.locator("#log p").all_text_contents() == ["Again", ""]
    assert page.text_content("#status") == "Stopped"


def test_a_browser_without_webgpu_is_told_so(site, page, url_of):
    page.add_init_script("delete Navigator.prototype.gpu")
    page.goto(url_of(site))
    assert page.text_content(".fault").startswith("This browser has no WebGPU.")
    assert page.is_disabled("[name=send]")


def test_without_npm_nothing_is_written(model, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(DragonError, match=r"install Node\.js"):
        export(str(model), tmp_path / "site")
    assert not (tmp_path / "site").exists()
