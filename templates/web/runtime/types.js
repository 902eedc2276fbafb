// --- Element types and errors

// The typed arrays that can hold each element type. Results come as the first. 16-bit floats are given as their bits.
const ARRAYS = {
  f32: ["Float32Array"],
  f16: ["Uint16Array", "Float16Array"],
  bf16: ["Uint16Array"],
  i32: ["Int32Array", "Uint32Array"],
  i8: ["Int8Array"],
  u8: ["Uint8Array"],
  bool: ["Uint8Array"],
};

export class DragonError extends Error {
  name = "DragonError";
}

// Node has no global GPUBufferUsage, GPUMapMode or GPUShaderStage. The specification fixes their values.
const [MAP_READ, COPY_SRC, COPY_DST, UNIFORM, STORAGE] = [0x1, 0x4, 0x8, 0x40, 0x80];
const [READ_MODE, COMPUTE_STAGE] = [0x1, 0x4];

/** Rounds to nearest even. Not every browser has Float16Array. */
function halfBits(value) {
  const [sign, magnitude] = [value < 0 || Object.is(value, -0) ? 0x8000 : 0, Math.abs(value)];
  if (Number.isNaN(value)) return 0x7e00;
  if (magnitude >= 65520) return sign | 0x7c00;
  const exponent = Math.max(Math.floor(Math.log2(magnitude)), -14);
  const units = magnitude / 2 ** (exponent - 10) + 2 ** 52 - 2 ** 52;
  return sign | (((exponent + 14) << 10) + units);
}

/** The stored form of a tensor that is `value` everywhere. */
function filled(tensor, length, value) {
  if (tensor.packedAxis !== null) {
    const lane = value & (2 ** bitsOf(tensor.dtype) - 1);
    return new Uint32Array(length).fill((0xffffffff / (2 ** bitsOf(tensor.dtype) - 1)) * lane);
  }
  if (tensor.dtype === "f16") return new Uint16Array(length).fill(halfBits(value));
  if (tensor.dtype === "bf16") {
    const [bits] = new Uint32Array(Float32Array.of(value).buffer);
    return new Uint16Array(length).fill((bits + 0x7fff + ((bits >>> 16) & 1)) >>> 16);
  }
  return new globalThis[ARRAYS[tensor.dtype][0]](length).fill(value);
}
