// BDH on WebGPU. The weights and each layer's memory stay on the device; only logits come back.
import { defaultDevice, upload } from "./dragonc-runtime.js";

async function fetchSafetensors(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`cannot load ${url}: ${response.status}`);
  const bytes = await response.arrayBuffer();
  const start = 8 + new DataView(bytes).getUint32(0, true);
  const { __metadata__: metadata, ...entries } = JSON.parse(new TextDecoder().decode(bytes.slice(8, start)));
  const tensors = Object.entries(entries).map(
    ([
      name,
      {
        dtype,
        shape,
        data_offsets: [from, to],
      },
    ]) => {
      const Data = dtype === "F32" ? Float32Array : Int32Array;
      return [name, { data: new Data(bytes, start + from, (to - from) / 4), shape }];
    },
  );
  return { metadata, tensors };
}

export class Model {
  #position = 0;
  #memories = [];

  static async load() {
    const device = await defaultDevice();
    const { metadata, tensors } = await fetchSafetensors(new URL("./weights.safetensors", import.meta.url));
    const loadOp = async (name) => (await import(`./${name}.js`)).load(device);
    const [embed, step, predict] = await Promise.all(["embed", metadata.step, "predict"].map(loadOp));
    const onDevice = tensors.map(([name, tensor]) => [name, upload(device, tensor)]);
    const { table, lm_head, ...weights } = Object.fromEntries(onDevice);
    return Object.assign(new Model(), {
      embed,
      step,
      predict,
      table,
      lm_head,
      weights,
      layers: Number(metadata.layers),
    });
  }

  get description() {
    const [heads, , neurons] = this.weights.encoder.shape;
    const type = this.weights.encoder_scales ? "int8" : "f32";
    return `${this.layers} layers, ${heads} heads of ${neurons} neurons, ${type} weights`;
  }

  /** Forgets the text so far. */
  reset() {
    this.#memories.splice(0).forEach((memory) => memory.release());
    this.#position = 0;
  }

  /** Reads one byte, and gives the logits of the next. */
  async feed(token) {
    let { x } = this.embed.dispatch({ token, table: this.table });
    for (let layer = 0; layer < this.layers; layer++) {
      const rho = this.#memories[layer];
      const { y, state } = this.step.dispatch({ x, rho, start: this.#position, ...this.weights });
      x.release();
      rho?.release();
      [x, this.#memories[layer]] = [y, state];
    }
    this.#position++;
    const { logits } = await this.predict.run({ x, lm_head: this.lm_head });
    x.release();
    return logits.data;
  }
}

/** At temperature 0, the likeliest byte. Adding Gumbel noise and taking the largest draws from the softmax. */
export function sample(logits, temperature) {
  const scores = Array.from(logits, (logit) => logit - temperature * Math.log(-Math.log(Math.random() || 0.5)));
  return scores.indexOf(Math.max(...scores));
}
