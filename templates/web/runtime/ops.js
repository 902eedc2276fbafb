// --- Ops

const FORMAT = "dragonc-wgsl";
const VERSIONS = [1, 2, 3];

class Op {
  #context;
  #program;
  #kernels;

  constructor(device, program, kernels, gradient) {
    Object.assign(this, { name: program.name, device, gradient });
    this.#context = Context.of(device);
    this.#program = program;
    this.#kernels = kernels;
  }

  dispatch(args) {
    const { values, sizes } = bind(this.device, this.#program, args);
    for (const { name } of this.#writtenOnHost(values)) {
      throw new DragonError(`${this.name}: argument '${name}' is written in place; upload() it, or use run()`);
    }
    return this.#dispatch(values, sizes);
  }

  run(args) {
    this.#context.refuseWhileRecording("run()");
    return this.#run(args);
  }

  async #run(args) {
    const { values, sizes } = bind(this.device, this.#program, args);
    const written = this.#writtenOnHost(values).map((parameter) => {
      const { data, shape } = values.get(parameter.name);
      values.set(parameter.name, upload(this.device, { data, shape, dtype: storedType(parameter) }));
      return { data, tensor: values.get(parameter.name) };
    });
    const tensors = written.map(({ tensor }) => tensor);
    try {
      const results = this.#dispatch(values, sizes);
      tensors.push(...Object.values(results));
      if (tensors.length === 0) await this.#context.finish();
      const found = await Promise.all(tensors.map((tensor) => tensor.read()));
      written.forEach(({ data }) => bytesIn(data).set(bytesIn(found.shift().data)));
      return Object.fromEntries(Object.keys(results).map((name, number) => [name, found[number]]));
    } finally {
      tensors.forEach((tensor) => tensor.release());
    }
  }

  #writtenOnHost(values) {
    return this.#program.parameters.filter(({ name, inout }) => inout && values.get(name).data);
  }

  #dispatch(values, sizes) {
    const context = this.#context;
    if (globalThis[IS_RECORDING] && !context.recording) {
      const fix = "load the ops on one device, and compile them into one folder";
      throw new DragonError(`${this.name} has another device or runtime than record(), so it cannot be recorded; ${fix}`);
    }
    const batch = context.recording ?? new Batch(context, context.pool);
    return context.watch(this.name, () => {
      try {
        const results = batch.addAllOrNone(() => this.#addTo(batch, values, sizes));
        if (!context.recording) batch.submit();
        return results;
      } finally {
        if (!context.recording) batch.release();
      }
    });
  }

  #addTo(batch, values, sizes) {
    const program = this.#program;
    const call = new Call(batch, program, this.#kernels, values);
    for (const parameter of program.parameters.filter(({ byValue }) => !byValue)) {
      const value = values.get(parameter.name);
      const data = isNumber(value) ? filled(parameter, count(storedShape(parameter, sizes)), value) : value.data;
      const memory = data ? batch.upload(data) : batch.borrow(value.buffer);
      call.places.set(parameter.name, { memory, offset: data ? 0 : (value.offset ?? 0) });
    }
    const results = program.results.map((result) => {
      const memory = call.allocate({ buffer: result.name }, sizes);
      return [result.name, new DeviceTensor(this.#context, memory, storedType(result), storedShape(result, sizes))];
    });
    batch.results.push(...results.map(([, tensor]) => tensor));
    for (const [step, seen] of unrolled(program.steps, sizes)) call[step.op](step, seen);
    return Object.fromEntries(results);
  }
}

async function fetched(url, options) {
  const response = await fetch(url, options).catch((error) => {
    options?.signal?.throwIfAborted();
    return { ok: false, status: error.message };
  });
  if (!response.ok) throw new DragonError(`cannot load ${url}: ${response.status}`);
  return response;
}

/** `shader` gives the text of a file that the manifest names. */
async function buildOp(origin, manifest, shader, device) {
  if (manifest?.format !== FORMAT || !VERSIONS.includes(manifest.version)) {
    throw new DragonError(`${origin} is not a ${FORMAT} manifest of version 1 to ${VERSIONS.at(-1)}; compile the op again`);
  }
  device ??= await defaultDevice();
  const build = async (program, gradient) => {
    const compiled = program.kernels.map(async (kernel) => Kernel.compile(device, kernel, await shader(kernel.file)));
    return new Op(device, program, await Promise.all(compiled), gradient);
  };
  return build(manifest.forward, manifest.gradient ? await build(manifest.gradient) : undefined);
}

/** Generated modules call this with the files that they carry. */
export function loadCarriedOp(manifest, shaders, device) {
  return buildOp(`the module ${manifest.name}`, manifest, (file) => shaders[file], device);
}

export async function loadOp(manifestUrl, device) {
  const url = new URL(manifestUrl, globalThis.location?.href);
  const manifest = await (await fetched(url)).json().catch(() => null);
  return buildOp(url, manifest, async (file) => (await fetched(new URL(file, url))).text(), device);
}
