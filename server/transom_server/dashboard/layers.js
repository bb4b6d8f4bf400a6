import { byId, element, legendEntry, replaceAll, share, tableRow } from "./dom.js";
import { UNKNOWN, count, plural, size } from "./format.js";

const WINDOWS_ON_AXIS = 4; // at first, which leaves global layers room to be seen growing
const AXIS_WITH_NO_WINDOW = 1024;
const AXIS_STEPS = 4;
const NUMBER_PIXELS = 28;

/** A bar for each layer, on an axis of tokens that stays still until a bar would leave it. */
export class LayerPlot {
  #top = 0;

  draw(reading) {
    const layers = reading.layers;
    const sequences = Math.max(1, reading.value("requests_running"));
    const heights = layers.map((layer) => layer.tokens / sequences);
    const tallest = heights.reduce((most, height) => Math.max(most, height));
    const windows = windowsOf(layers);
    this.#fitAxis(tallest, windows);
    this.#drawLevels(windows);
    this.#drawBars(layers, heights, tallest);
    drawLegend(layers);
    replaceAll(byId("layer-rows"), layers.map(layerRow));
  }

  /** It doubles when it must, and comes down only when most of it is empty. */
  #fitAxis(tallest, windows) {
    const least = windows.length ? WINDOWS_ON_AXIS * windows.at(-1) : AXIS_WITH_NO_WINDOW;
    const needed = 2 ** Math.ceil(Math.log2(Math.max(least, tallest)));
    if (needed > this.#top || needed < this.#top / 2 || !tallest) this.#top = needed;
  }

  #drawLevels(windows) {
    const ticks = Array.from({ length: AXIS_STEPS + 1 }, (_, step) => (this.#top * step) / AXIS_STEPS);
    const axis = ticks.map((tokens) => this.#level(tokens, element("span", "note", count(tokens))));
    const marks = windows.map((tokens) => this.#level(tokens, element("span", "", `window: ${count(tokens)} tokens`)));
    replaceAll(byId("layer-axis"), axis);
    replaceAll(byId("windows"), marks);
  }

  #level(tokens, label) {
    const line = element("div", "level");
    line.style.bottom = share(tokens, this.#top);
    line.append(label);
    return line;
  }

  /** Columns are kept between readings, so that their bars glide. */
  #drawBars(layers, heights, tallest) {
    const plot = byId("layers");
    if (plot.children.length !== layers.length) replaceAll(plot, layers.map(emptyColumn));
    const numberEvery = Math.ceil((NUMBER_PIXELS * layers.length) / plot.clientWidth);
    for (const { index, kind, bytes } of layers) {
      const column = plot.children[index];
      column.className = kind;
      column.title = `Layer ${index}, ${kind}: ${size(bytes)}`;
      column.querySelector(".bar").style.height = share(heights[index], this.#top);
      column.querySelector(".spared").style.height = share(kind === "local" ? tallest : 0, this.#top);
      column.querySelector(".note").hidden = index % numberEvery !== 0;
    }
  }
}

/** Smallest first. */
function windowsOf(layers) {
  const sizes = new Set(layers.filter((layer) => layer.kind === "local").map((layer) => layer.window));
  return Array.from(sizes).sort((a, b) => a - b);
}

function emptyColumn({ index }) {
  const column = element("div", "");
  column.append(element("div", "spared"), element("div", "bar"), element("span", "note", index));
  return column;
}

function drawLegend(layers) {
  const windows = windowsOf(layers);
  const habits = {
    local: `the last ${windows.map(count).join(" or ")} tokens`,
    global: "every token",
    shared: "another layer's cache",
  };
  const entries = Array.from(Map.groupBy(layers, (layer) => layer.kind), ([kind, group]) => {
    const bytes = group.reduce((total, layer) => total + layer.bytes, 0);
    const reads = group.length === 1 ? "reads" : "read";
    return legendEntry(kind, `${plural(group.length, `${kind} layer`)} ${reads} ${habits[kind]}:`, size(bytes));
  });
  if (windows.length) entries.push(element("li", "spared", "not held, thanks to the window"));
  replaceAll(byId("kinds"), entries);
}

function layerRow({ index, kind, window, tokens, bytes }) {
  return tableRow([index, kind, window ? count(window) : UNKNOWN, count(tokens), size(bytes)]);
}
