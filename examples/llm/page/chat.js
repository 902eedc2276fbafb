// A conversation: its messages as the model's tokens, and the model's tokens as text.
import { Template } from "./jinja.js";
import { Tokenizer } from "./tokenizers.js";

export class Chat {
  #history = [];
  #model;
  #settings;
  #template;
  #tokenizer;

  /** `vocabulary` is the content of tokenizer.json. */
  constructor(model, settings, vocabulary) {
    this.#model = model;
    this.#settings = settings;
    this.#template = new Template(settings.template);
    this.#tokenizer = new Tokenizer(vocabulary, { clean_up_tokenization_spaces: false });
  }

  clear() {
    this.#history = [];
  }

  encode(messages) {
    const text = this.#template.render({ ...this.#settings.specialTokens, messages, add_generation_prompt: true });
    return this.#tokenizer.encode(text, { add_special_tokens: false }).ids;
  }

  /** Returns the messages so far with this one, and their tokens. The oldest are forgotten to leave room to answer. */
  prompt(content) {
    const { context, count } = this.#settings;
    const room = context - Math.min(count, Math.floor(context / 4));
    let messages = [...this.#history, { role: "user", content }];
    let tokens;
    while ((tokens = this.encode(messages)).length > room && messages.length > 1) messages = messages.slice(2);
    if (tokens.length > context) throw new Error(`That takes ${tokens.length} tokens, and only ${context} fit.`);
    return { messages, tokens };
  }

  /** Yields the whole text of the answer after each of its tokens. */
  async *answer({ messages, tokens }, options) {
    const [{ stopTokens, count }, drawn] = [this.#settings, []];
    let content = "";
    for await (const token of this.#model.generate(tokens, options)) {
      if (stopTokens.includes(token)) break;
      drawn.push(token);
      // A token may end in the middle of a character.
      yield (content = this.#tokenizer.decode(drawn, { skip_special_tokens: true }).replace(/\ufffd+$/, ""));
      if (drawn.length === count) break;
    }
    this.#history = [...messages, { role: "assistant", content }];
  }
}
