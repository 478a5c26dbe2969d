// Opens a rewritten model on WebGPU, and makes its inputs.

// Only this build has QMoE: the default one has an older WebGPU provider.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.webgpu.min.mjs";

const ARRAYS = {
  float32: Float32Array,
  float16: globalThis.Float16Array,
  int64: BigInt64Array,
  int32: Int32Array,
  bool: Uint8Array,
};

async function exists(url) {
  return (await fetch(url, { method: "HEAD" })).ok;
}

/** model.onnx.data, or the shards model.onnx_data, model.onnx_data_1 and so on. */
async function dataFiles(url) {
  const found = [];
  for (let next = `${url}_data`; await exists(next); next = `${url}_data_${found.length}`) {
    found.push(next);
  }
  if (await exists(`${url}.data`)) found.push(`${url}.data`);
  return found.map((data) => ({ path: decodeURIComponent(data.split("/").pop()), data }));
}

export async function open(url) {
  if (!(await navigator.gpu?.requestAdapter())) throw new Error("this browser offers no WebGPU device");
  if (!(await exists(url))) throw new Error(`there is no model at ${url}`);
  return ort.InferenceSession.create(url, { executionProviders: ["webgpu"], externalData: await dataFiles(url) });
}

/** One sequence of these tokens, after empty caches. An input that takes no tokens gets a sine wave. */
export function feedsFor(session, tokens) {
  const feeds = {};
  for (const { name, type, shape } of session.inputMetadata) {
    const length = /^(past|cache_params)/.test(name) ? 0 : tokens.length;
    const isBatch = (axis) => axis === 0 && shape.length > 1;
    const dims = shape.map((size, axis) => (Number.isInteger(size) ? size : isBatch(axis) ? 1 : length));
    const element = (_, index) => {
      let value = Math.sin(index);
      if (name.endsWith("input_ids")) value = tokens[index % tokens.length];
      else if (name.includes("position")) value = index % tokens.length;
      else if (name.includes("mask")) value = 1;
      else if (!length || !type.startsWith("float")) value = 0;
      return type === "int64" ? BigInt(value) : value;
    };
    if (!ARRAYS[type]) throw new Error(`cannot make the ${type} input '${name}'`);
    const count = dims.reduce((product, size) => product * size, 1);
    feeds[name] = new ort.Tensor(type, ARRAYS[type].from({ length: count }, element), dims);
  }
  return feeds;
}
