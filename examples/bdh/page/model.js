// BDH on WebGPU. The weights and each layer's memory stay on the device; only logits come back.
import { defaultDevice, loadSafetensors } from "./dragonc-runtime.js";

export class Model {
  #position = 0;
  #memories = [];

  static async load() {
    const device = await defaultDevice();
    const { metadata, tensors } = await loadSafetensors(device, new URL("./weights.safetensors", import.meta.url));
    const loadOp = async (name) => (await import(`./${name}.js`)).load(device);
    const [embed, step, predict] = await Promise.all(["embed", metadata.step, "predict"].map(loadOp));
    const { table, lm_head, ...weights } = tensors;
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
