const SAMPLE = /^([\w:]+)(?:\{(.*)\})? (\S+)$/;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

/** The server's metrics at one moment. */
export class Reading {
  #samples = new Map();

  constructor(text) {
    this.time = Date.now() / 1000;
    for (const line of text.split("\n")) {
      const match = SAMPLE.exec(line);
      if (!match) continue;
      const name = match[1].replace(/^transom_/, "");
      if (!this.#samples.has(name)) this.#samples.set(name, []);
      this.#samples.get(name).push({ labels: parseLabels(match[2] ?? ""), value: Number(match[3]) });
    }
    if (!this.#samples.has("kv_capacity_bytes")) throw new Error("These are not Transom's metrics.");
  }

  samples(name) {
    return this.#samples.get(name) ?? [];
  }

  value(name) {
    return this.samples(name)[0]?.value;
  }

  isOfSameServer(other) {
    return this.value("start_time_seconds") === other?.value("start_time_seconds");
  }

  get model() {
    return this.samples("vllm:num_requests_running")[0].labels.model_name;
  }

  get version() {
    return this.samples("build_info")[0].labels.version;
  }

  /** The three metrics list the layers in the same order. */
  get layers() {
    const tokens = this.samples("kv_layer_tokens");
    const windows = this.samples("kv_layer_window_tokens");
    return this.samples("kv_layer_bytes").map((sample, index) => ({
      index,
      kind: sample.labels.kind,
      bytes: sample.value,
      tokens: tokens[index].value,
      window: windows[index].value,
    }));
  }
}

function parseLabels(text) {
  const labels = {};
  for (const [, name, value] of text.matchAll(LABEL)) {
    labels[name] = value.replace(/\\(.)/g, (_, escaped) => (escaped === "n" ? "\n" : escaped));
  }
  return labels;
}
