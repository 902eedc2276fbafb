// Runs llama.dragon: a prompt in pieces, and then one replay for each new token. Only tokens leave the device.
import { defaultDevice, loadSafetensors, record, upload } from "./dragonc-runtime.js";

const MODULES = ["embed-token", "layer-token", "embed-piece", "layer-piece", "head", "sample"];

export class Llama {
  #settings;
  #inputs;
  #readPiece;
  #step;
  // The tokens whose keys and values are in the cache.
  #cached = [];

  /** `onProgress` is given the bytes of the weights that are `loaded`, and their `total`. */
  static async load(settings, onProgress) {
    const device = await defaultDevice();
    const loadOp = async (name) => [name, await (await import(`./${name}.js`)).load(device)];
    const stop = new AbortController();
    const [ops, { tensors }] = await Promise.all([
      Promise.all(MODULES.map(loadOp)),
      loadSafetensors(device, new URL("./weights.safetensors", import.meta.url), { onProgress, signal: stop.signal }),
    ]).finally(() => stop.abort());
    return new Llama(device, settings, Object.fromEntries(ops), tensors);
  }

  constructor(device, settings, ops, tensors) {
    const { layers, epsilon, tied, cacheShape } = settings;
    const zeros = (Type, shape, dtype) =>
      upload(device, { data: new Type(shape.reduce((a, b) => a * b, 1)), shape, dtype });
    const caches = Array.from({ length: layers }, () => zeros(Uint16Array, cacheShape, "bf16"));
    const weights = (prefix) => {
      const named = Object.entries(tensors).filter(([name]) => name.startsWith(prefix));
      return Object.fromEntries(named.map(([name, tensor]) => [name.split(".").at(-1), tensor]));
    };
    // Whatever changes between replays lies on the device.
    const [piece, token, at, seed] = [[settings.piece], [1], [], []].map((shape) => zeros(Int32Array, shape));
    const temperature = zeros(Float32Array, []);

    const decode = (use, tokens) => {
      let { x, cosines, sines } = ops[`embed-${use}`].dispatch({ tokens, at, ...weights("embed.") });
      caches.forEach((cache, i) => {
        const given = { x, at, cosines, sines, epsilon, cache, ...weights(`layers.${i}.`) };
        const { y } = ops[`layer-${use}`].dispatch(given);
        x.release();
        x = y;
      });
      return x;
    };
    this.#settings = settings;
    this.#inputs = { piece, token, at, seed, temperature };
    this.#readPiece = record(device, () => decode("piece", piece));
    this.#step = record(device, () => {
      const table = tied ? weights("embed.table") : {};
      const { logits } = ops.head.dispatch({ x: decode("token", token), epsilon, ...table, ...weights("head.") });
      ops.sample.dispatch({ logits, temperature, seed, tokens: token, at });
    });
  }

  /** Yields the tokens that follow, until the cache is full or `signal` aborts. A cached start is not read again. */
  async *generate(prompt, { temperature = 0, seed = 0, signal, onProgress } = {}) {
    await this.#read(prompt.slice(0, -1), signal, onProgress);
    if (signal?.aborted) return;
    const inputs = this.#inputs;
    inputs.token.write(prompt.at(-1));
    inputs.at.write(prompt.length - 1);
    inputs.seed.write(seed);
    inputs.temperature.write(temperature);
    const step = () => {
      this.#step.replay();
      return inputs.token.read();
    };
    let pending = step();
    this.#cached.push(prompt.at(-1));
    try {
      while (pending && !signal?.aborted) {
        // A step finds its token on the device, so it can be queued while the token is on its way here.
        const [current, next] = [pending, this.#cached.length < this.#settings.context ? step() : null];
        pending = next;
        const [token] = (await current).data;
        if (next) this.#cached.push(token);
        yield token;
      }
    } finally {
      await pending;
    }
  }

  async #read(tokens, signal, onProgress) {
    const [{ piece, at }, length] = [this.#inputs, this.#settings.piece];
    let shared = 0;
    while (shared < tokens.length && tokens[shared] === this.#cached[shared]) shared++;
    this.#cached.length = shared;
    const report = () => onProgress?.({ loaded: this.#cached.length - shared, total: tokens.length - shared });
    report();
    for (let start = shared; start < tokens.length && !signal?.aborted; start += length) {
      const part = tokens.slice(start, start + length);
      // Padding lands beyond the used part of the cache, which no token sees before it is written again.
      piece.write(Int32Array.from({ length }, (_, i) => part[i] ?? -1));
      at.write(start);
      this.#readPiece.replay();
      this.#cached.push(...part);
      // Progress then shows what the device has done, and not what is queued.
      await at.read();
      report();
    }
  }
}
