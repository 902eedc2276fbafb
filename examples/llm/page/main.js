import { Chat } from "./chat.js";
import { Llama } from "./model.js";

const [title, about, log, status, progress, form] = ["title", "about", "log", "status", "progress", "form"].map((id) =>
  document.getElementById(id),
);
// It aborts the answer that is being written, if there is one.
let running = null;

/** Without a `total` there is no bar. */
function report(text, { loaded = 0, total = 0, isFault = false } = {}) {
  Object.assign(status, { textContent: text, className: isFault ? "fault" : "", role: isFault ? "alert" : null });
  progress.style.visibility = total ? "visible" : "hidden";
  progress.value = total && loaded / total;
}

const fail = (error) => report(error.message, { isFault: true });

function setRunning(controller) {
  running = controller;
  form.send.hidden = form.send.disabled = form.clear.disabled = Boolean(running);
  form.stop.hidden = !running;
  log.ariaBusy = Boolean(running);
}

function addMessage(role, text) {
  const message = Object.assign(document.createElement("p"), { className: role, textContent: text, dir: "auto" });
  log.append(message);
  log.scrollTop = log.scrollHeight;
  return message;
}

/** The log follows a growing answer, unless the reader has scrolled away from its end. */
function rewrite(message, text) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  message.textContent = text;
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

async function send(chat, text, signal) {
  const prompt = chat.prompt(text);
  form.message.value = "";
  addMessage("user", text);
  const message = addMessage("assistant", "");
  const options = {
    temperature: form.temperature.valueAsNumber,
    seed: Math.floor(Math.random() * 2 ** 31),
    signal,
    onProgress: (part) => report(`Reading the prompt: ${part.loaded} of ${part.total} tokens`, part),
  };
  let [count, started] = [0, 0];
  for await (const answer of chat.answer(prompt, options)) {
    rewrite(message, answer);
    if (count++ === 0) started = performance.now();
    const rate = (1000 * (count - 1)) / Math.max(performance.now() - started, 1);
    report(count > 1 ? `${count} tokens, ${rate.toFixed(rate < 1 ? 2 : 1)} tokens per second` : "1 token");
  }
  if (count === 0) report(signal.aborted ? "Stopped" : "The model gave no answer");
}

async function fetchJson(name) {
  try {
    const response = await fetch(name);
    if (!response.ok) throw new Error(response.status);
    return await response.json();
  } catch (error) {
    throw new Error(`cannot load ${name}: ${error.message}`);
  }
}

function reportLoading({ loaded, total }) {
  const [done, all] = [loaded, total].map((bytes) => Math.round(bytes / 1e6));
  report(loaded < total ? `Loading the weights: ${done} of ${all} MB` : "Compiling the shaders", { loaded, total });
}

async function start() {
  report("Loading");
  const [settings, vocabulary] = await Promise.all(["settings.json", "tokenizer.json"].map(fetchJson));
  document.title = title.textContent = settings.name;
  about.textContent = `${settings.format} weights, on WebGPU`;
  const chat = new Chat(await Llama.load(settings, reportLoading), settings, vocabulary);
  report("Ready");
  setRunning(null);

  form.addEventListener("submit", async () => {
    const text = form.message.value.trim();
    if (running || !text) return;
    setRunning(new AbortController());
    await send(chat, text, running.signal).catch(fail);
    setRunning(null);
  });
  form.stop.addEventListener("click", () => running.abort());
  form.clear.addEventListener("click", () => {
    chat.clear();
    log.replaceChildren();
    report("Ready");
  });
}

form.addEventListener("submit", (event) => event.preventDefault());
form.message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
start().catch(fail);
