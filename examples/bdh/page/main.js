import { Model, sample } from "./model.js";

const [form, status, given, generated, speed] = ["form", "status", "given", "generated", "speed"].map((id) =>
  document.getElementById(id),
);
let running = false;

function fail(error) {
  status.textContent = error.message;
  status.className = "fault";
}

async function generate(model) {
  const [count, temperature] = [form.count.valueAsNumber, form.temperature.valueAsNumber];
  [given.textContent, generated.textContent, speed.textContent] = [form.prompt.value, "", ""];
  model.reset();
  let logits;
  for (const byte of new TextEncoder().encode(form.prompt.value)) {
    if (running) logits = await model.feed(byte);
  }
  const [decoder, started] = [new TextDecoder(), performance.now()];
  for (let done = 1; done <= count && running; done++) {
    const byte = sample(logits, temperature);
    generated.textContent += decoder.decode(Uint8Array.of(byte), { stream: true });
    logits = await model.feed(byte);
    speed.textContent = `${((1000 * done) / (performance.now() - started)).toFixed(1)} tokens per second`;
  }
  generated.textContent += decoder.decode();
}

function setRunning(value) {
  running = value;
  [form.go.disabled, form.stop.disabled] = [value, !value];
}

Model.load().then((model) => {
  status.textContent = model.description;
  setRunning(false);
  form.stop.addEventListener("click", () => (running = false));
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    setRunning(true);
    await generate(model).catch(fail);
    setRunning(false);
  });
  form.requestSubmit();
}, fail);
