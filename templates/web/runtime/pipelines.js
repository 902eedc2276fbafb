// --- Pipelines

const PACKED_DOT = "packed_4x8_integer_dot_product";
const PLAIN_DOT = `fn dot4I8Packed(a: u32, b: u32) -> i32 {
  let up = vec4u(24, 16, 8, 0);
  return dot((vec4(i32(a)) << up) >> vec4u(24), (vec4(i32(b)) << up) >> vec4u(24));
}`.replaceAll("\n", "");

function pipelineLayout(device, bindings) {
  const entries = bindings.map(({ binding, type }) => ({ binding, visibility: COMPUTE_STAGE, buffer: { type } }));
  return device.createPipelineLayout({ bindGroupLayouts: [device.createBindGroupLayout({ entries })] });
}

/** The number of a binding's later page. Compiled shaders number theirs below 16. */
const pageBinding = (binding, page) => binding + 16 * page;

/** Rewrites each `name[index]` as `reader(index)`. */
function readThrough(code, name, reader) {
  const closers = [];
  return code.replace(new RegExp(`(?<![\\w.])${name}\\[|\\[|\\]`, "g"), (token) => {
    if (token === "]") return closers.pop() ?? token;
    closers.push(token === "[" ? "]" : ")");
    return token === "[" ? token : `${reader}(`;
  });
}

/**
 * Spreads a read-only array over several bindings. The compiler does that for the sizes that it knows, and this does
 * it for the rest: `table[i]` becomes a call that loads from every binding, which bounds checks make safe, and selects
 * one value. A branch for each load would take minutes to compile. No name from the compiler has a double underscore.
 */
function withPages(code, binding, pages, pageBytes) {
  const declaration = new RegExp(`@binding\\(${binding}\\) var<storage, read> (\\w+): array<(\\w+)>;`);
  const [, name, type] = code.match(declaration);
  const length = pageBytes / (type.startsWith("vec4") ? 16 : 4);
  const later = Array.from({ length: pages - 1 }, (_, number) => [number + 1, `page__${binding}_${number + 1}`]);
  return [
    readThrough(code, name, `read__${binding}`),
    ...later.map(([page, array]) => {
      return `@group(0) @binding(${pageBinding(binding, page)}) var<storage, read> ${array}: array<${type}>;`;
    }),
    `fn read__${binding}(index__: i32) -> ${type} { var value__ = ${name}[index__];`,
    ...later.map(([page, array]) => {
      return `value__ = select(value__, ${array}[index__ - ${page * length}], index__ >= ${page * length});`;
    }),
    "return value__; }",
  ].join("\n");
}

/** A kernel of the manifest, with a pipeline for each way in which its tensors have taken several bindings. */
class Kernel {
  #device;
  #code;
  #pipelines = new Map();

  static async compile(device, description, code) {
    const hasDot = globalThis.navigator?.gpu?.wgslLanguageFeatures?.has(PACKED_DOT);
    // On one line, so that errors keep their line numbers.
    const kernel = new Kernel(device, description, hasDot ? code : code.replace(`requires ${PACKED_DOT};`, PLAIN_DOT));
    const pages = kernel.bindings.map(() => 1);
    const descriptor = kernel.#descriptor(pages);
    const { messages } = await descriptor.compute.module.getCompilationInfo();
    const error = messages.find(({ type }) => type === "error");
    if (error) throw new DragonError(`${kernel.file}:${error.lineNum}:${error.linePos}: ${error.message}`);
    const pipeline = await device.createComputePipelineAsync(descriptor).catch((fault) => {
      throw new DragonError(`${kernel.file}: ${fault.message}`);
    });
    kernel.#pipelines.set(pages.join(), pipeline);
    return kernel;
  }

  constructor(device, { name, file, uniforms, bindings }, code) {
    Object.assign(this, { name, file, uniforms, bindings });
    this.#device = device;
    this.#code = code;
  }

  /** `pages` says how many bindings of `pageBytes` stand for each of `bindings`. */
  pipeline(pages, pageBytes) {
    const key = pages.join();
    if (!this.#pipelines.has(key)) {
      this.#pipelines.set(key, this.#device.createComputePipeline(this.#descriptor(pages, pageBytes)));
    }
    return this.#pipelines.get(key);
  }

  #descriptor(pages, pageBytes) {
    const bindings = this.uniforms.length > 0 ? [{ binding: 0, type: "uniform" }] : [];
    let code = this.#code;
    this.bindings.forEach(({ binding, type }, number) => {
      for (let page = 0; page < pages[number]; page++) bindings.push({ binding: pageBinding(binding, page), type });
      if (pages[number] > 1) code = withPages(code, binding, pages[number], pageBytes);
    });
    const module = this.#device.createShaderModule({ code, label: this.name });
    return { layout: pipelineLayout(this.#device, bindings), compute: { module, entryPoint: this.name } };
  }
}

const COPIER_THREADS = 256;
const COPIER = `struct Range { source: u32, to: u32, words: u32 }
@group(0) @binding(0) var<uniform> range: Range;
@group(0) @binding(1) var<storage, read> source: array<u32>;
@group(0) @binding(2) var<storage, read_write> to: array<u32>;

@compute @workgroup_size(${COPIER_THREADS})
fn copy(@builtin(global_invocation_id) thread: vec3u, @builtin(num_workgroups) groups: vec3u) {
  let word = thread.y * groups.x * ${COPIER_THREADS} + thread.x;
  if (word < range.words) { to[range.to + word] = source[range.source + word]; }
}`;

/** Unlike copyBufferToBuffer, a shader needs no usage but STORAGE, and does not end the compute pass. */
function createCopier(device) {
  const module = device.createShaderModule({ code: COPIER, label: "copy" });
  return device.createComputePipeline({ layout: "auto", compute: { module, entryPoint: "copy" } });
}
