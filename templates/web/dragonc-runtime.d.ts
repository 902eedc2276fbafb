// GPUDevice and GPUBuffer come from TypeScript's DOM library or, where that lacks them, from @webgpu/types.

/** Packed tensors are `i32` words. */
export type StoredType = "f32" | "f16" | "bf16" | "i32" | "i8" | "u8" | "bool";

/** Float16Array, if the project's `lib` has it. */
export type HalfArray = typeof globalThis extends { Float16Array: { prototype: infer Data extends ArrayBufferView } }
  ? Data
  : never;

/** The typed arrays that hold each type. */
interface Arrays {
  f32: Float32Array;
  f16: Uint16Array | HalfArray;
  bf16: Uint16Array;
  i32: Int32Array | Uint32Array;
  i8: Int8Array;
  u8: Uint8Array;
  bool: Uint8Array;
}

/** The types that an array can hold. */
type TypesIn<Data> = { [Type in StoredType]: Data extends Arrays[Type] ? Type : never }[StoredType];

/** The type that `upload` assumes. */
type AssumedType<Data> = Exclude<TypesIn<Data>, "bf16" | "bool">;

/** Dense and row-major. A packed axis counts words. 16-bit floats are given as their bits. */
export interface HostTensor<Data extends ArrayBufferView = ArrayBufferView, Type extends StoredType = any> {
  data: Data;
  shape: readonly number[];
  dtype?: Type;
}

/** The buffer needs the usage STORAGE, and room for the tensor's size rounded up to a multiple of 16. */
export interface BufferTensor<Type extends StoredType = any> {
  buffer: GPUBuffer;
  /** In bytes, and a multiple of the device's `minStorageBufferOffsetAlignment`. */
  offset?: number;
  shape: readonly number[];
  dtype?: Type;
}

/** A DeviceTensor is a BufferTensor too. One whose `Type` is not given is told apart by what it reads. */
export type Tensor<Data extends ArrayBufferView, Type extends StoredType = TypesIn<Data>> =
  | HostTensor<Data, Type>
  | (BufferTensor<Type> & { read?: () => Promise<{ data: Data }> });

/** A tensor that stays on the device. Any op on that device takes it as an argument. */
export class DeviceTensor<Data extends ArrayBufferView = any, Type extends StoredType = any>
  implements BufferTensor<Type>
{
  private constructor();
  /** For a tensor above the device's `maxBufferSize`, the first of its buffers. */
  readonly buffer: GPUBuffer;
  readonly shape: readonly number[];
  readonly dtype: Type;
  /** Rejects if any earlier work on the device has failed. */
  read(): Promise<HostTensor<Data, Type>>;
  /** Replaces its contents for later calls, without waiting. A number fills it. */
  write(values: number | boolean | Data | Arrays[Type]): void;
  /** Hands the buffer back for reuse. Calls that have been made or recorded with it are not affected. */
  release(): void;
}

export interface Op<
  Arguments,
  Results extends Record<keyof Results, ArrayBufferView>,
  Types extends Record<keyof Results, StoredType> = any,
> {
  readonly name: string;
  readonly device: GPUDevice;
  /** Runs the op and reads its results back, and its `inout` arguments that lie in JavaScript. */
  run(args: Arguments): Promise<{ [Name in keyof Results]: HostTensor<Results[Name], Types[Name]> }>;
  /** Submits the op without waiting, and leaves its results on the device. Within `record`, it is only recorded. */
  dispatch(args: Arguments): { [Name in keyof Results]: DeviceTensor<Results[Name], Types[Name]> };
}

/** Calls with their buffers and bind groups. */
export interface Recording<Returned> {
  /** Submits the calls without waiting, and returns what the recorded function returned, with new contents. */
  replay(): Returned;
  /** Frees the recording, with every tensor that its calls returned. */
  release(): void;
}

/**
 * Runs `calls` once, and keeps each `dispatch` on the device for `replay()` instead of submitting it. Numbers and
 * `{ data, shape }` are fixed as they are now. Pass what changes as a DeviceTensor, and `write` to that.
 */
export function record<Returned>(device: GPUDevice, calls: () => Returned): Recording<Returned>;

/** A wrong argument, a faulty shader, a missing or damaged file, or a browser without WebGPU. */
export class DragonError extends Error {}

/** One device, shared by all callers. Once it is lost, the next call gives a new one. */
export function defaultDevice(): Promise<GPUDevice>;

/** The condition keeps TypeScript from inferring `Type` from the place where the tensor is used. */
type Uploaded<Data extends ArrayBufferView, Type extends StoredType> = [Type] extends [infer Given extends StoredType]
  ? DeviceTensor<Data extends HalfArray ? Uint16Array : Data, Given>
  : never;

/** A Uint16Array counts as f16 and a Uint8Array as u8, unless `dtype` says otherwise. */
export function upload<Data extends ArrayBufferView, Type extends StoredType = AssumedType<Data>>(
  device: GPUDevice,
  tensor: HostTensor<Data, Type>,
): Uploaded<Data, Type>;

/** Streams a file to the device. `loaded` and `total` count its bytes. */
export function loadSafetensors(
  device: GPUDevice,
  source: string | URL | Response | Blob,
  options?: { onProgress?: (progress: { loaded: number; total: number }) => void; signal?: AbortSignal },
): Promise<{ tensors: Record<string, DeviceTensor>; metadata: Record<string, string> }>;

/** Loads an op from its manifest, and its shaders from beside that. */
export function loadOp(
  manifestUrl: string | URL,
  device?: GPUDevice,
): Promise<Op<Record<string, unknown>, Record<string, ArrayBufferView>>>;
