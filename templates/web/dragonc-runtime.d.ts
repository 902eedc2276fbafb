// GPUDevice and GPUBuffer come from TypeScript's DOM library or, where that lacks them, from @webgpu/types.

/** Packed tensors are `i32` words. */
export type StoredType = "f32" | "f16" | "bf16" | "i32" | "i8" | "u8" | "bool";

/** Dense and row-major. A packed axis counts words. 16-bit floats are given as their bits. */
export interface HostTensor<Data extends ArrayBufferView = ArrayBufferView> {
  data: Data;
  shape: readonly number[];
  dtype?: StoredType;
}

/** The buffer needs the usage STORAGE, and a size that is rounded up to a multiple of 16. */
export interface BufferTensor {
  buffer: GPUBuffer;
  shape: readonly number[];
  dtype?: StoredType;
}

export type Tensor<Data extends ArrayBufferView> = HostTensor<Data> | BufferTensor;

/** A tensor that stays on the device. Any op on that device takes it as an argument. */
export class DeviceTensor<Data extends ArrayBufferView = ArrayBufferView> implements BufferTensor {
  private constructor();
  readonly buffer: GPUBuffer;
  readonly shape: readonly number[];
  readonly dtype: StoredType;
  /** Rejects if any earlier work on the device has failed. */
  read(): Promise<HostTensor<Data>>;
  /** Hands the buffer back for reuse. Calls that have been made with it are not affected. */
  release(): void;
}

export interface Op<Arguments, Results extends Record<keyof Results, ArrayBufferView>> {
  readonly name: string;
  readonly device: GPUDevice;
  /** Runs the op and reads its results back. */
  run(args: Arguments): Promise<{ [Name in keyof Results]: HostTensor<Results[Name]> }>;
  /** Submits the op without waiting, and leaves its results on the device. */
  dispatch(args: Arguments): { [Name in keyof Results]: DeviceTensor<Results[Name]> };
}

/** A wrong argument, a faulty shader, a missing file or a browser without WebGPU. */
export class DragonError extends Error {}

/** One device, shared by all callers. */
export function defaultDevice(): Promise<GPUDevice>;

/** A Uint16Array counts as f16 and a Uint8Array as u8, unless `dtype` says otherwise. */
export function upload<Data extends ArrayBufferView>(device: GPUDevice, tensor: HostTensor<Data>): DeviceTensor<Data>;

export function loadOp(
  manifestUrl: string | URL,
  device?: GPUDevice,
): Promise<Op<Record<string, unknown>, Record<string, ArrayBufferView>>>;
