import { byId, legendEntry, replaceAll } from "./dom.js";
import { count, duration, rate } from "./format.js";
import { Stretch } from "./stretch.js";

const MOST_MINUTES = 2;
const SVG = "http://www.w3.org/2000/svg";

function percentiles(histogram) {
  const series = [50, 95, 99].map((rank) => [`p${rank}`, (stretch) => stretch.percentile(histogram, rank)]);
  return Object.fromEntries(series);
}

const CHARTS = [
  {
    id: "sequences",
    title: "Sequences",
    format: count,
    series: {
      running: (stretch) => stretch.latest.value("requests_running"),
      waiting: (stretch) => stretch.latest.value("requests_waiting"),
    },
  },
  {
    id: "prompt-rate",
    title: "Prompt tokens a second",
    format: rate,
    series: { computed: (stretch) => stretch.rate("computed_prompt_tokens_total") },
  },
  {
    id: "output-rate",
    title: "Output tokens a second",
    format: rate,
    series: { generated: (stretch) => stretch.rate("generated_tokens_total") },
  },
  {
    id: "first-token",
    title: "Time to first token",
    format: duration,
    series: percentiles("time_to_first_token_seconds"),
  },
  {
    id: "inter-token",
    title: "Time between tokens",
    format: duration,
    series: percentiles("inter_token_seconds"),
  },
];

/** One card's curves over the last two minutes. A value that is not known leaves a gap. */
class Chart {
  #card = byId("chart").content.firstElementChild.cloneNode(true);
  #points = [];
  #format;
  #series;

  constructor({ id, title, format, series }) {
    this.#format = format;
    this.#series = series;
    this.#card.id = id;
    this.#card.querySelector("h2").textContent = title;
    this.#card.querySelector("svg").setAttribute("aria-label", `${title}, over time`);
    byId("charts").append(this.#card);
  }

  /** With no stretch, nothing is known. */
  add(time, stretch) {
    const values = Object.values(this.#series).map((read) => (stretch ? read(stretch) : NaN));
    this.#points.push({ time, values });
    this.#points = this.#points.filter((point) => point.time >= time - 60 * MOST_MINUTES);
    this.#draw();
  }

  #draw() {
    const names = Object.keys(this.#series);
    const figures = this.#points.at(-1).values.map(this.#format);
    const known = this.#points.flatMap((point) => point.values).filter(Number.isFinite);
    const top = roundedUp(known.reduce((most, value) => Math.max(most, value), 0) || 1);
    const minutes = Math.ceil((this.#points.at(-1).time - this.#points[0].time) / 60) || 1;
    const plot = this.#card.querySelector("svg");
    const entries = names.map((name, index) => legendEntry(`series-${index}`, name, figures[index]));
    replaceAll(this.#card.querySelector(".legend"), entries);
    replaceAll(plot, names.map((_, index) => this.#curve(index, top, 60 * minutes)).reverse());
    this.#card.querySelector(".top").textContent = this.#format(top);
    this.#card.querySelector(".start").textContent = `${minutes} min ago`;
  }

  #curve(index, top, seconds) {
    const now = this.#points.at(-1).time;
    let outline = "";
    let isJoined = false;
    for (const { time, values } of this.#points) {
      const isKnown = Number.isFinite(values[index]);
      if (isKnown) {
        const place = `${100 - (100 * (now - time)) / seconds} ${100 - (100 * values[index]) / top}`;
        outline += isJoined ? `L${place}` : `M${place}h0`; // so that a lone point shows
      }
      isJoined = isKnown;
    }
    const curve = document.createElementNS(SVG, "path");
    curve.setAttribute("d", outline);
    curve.classList.add(`series-${index}`);
    return curve;
  }
}

/** To 1, 2 or 5 times a power of ten, so that the scale seldom moves. */
function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((step) => step * power >= value);
}

/** The row of charts, and the readings that their next points come from. */
export class Charts {
  #charts = CHARTS.map((description) => new Chart(description));
  #stretch = null;

  add(reading) {
    if (!this.#stretch?.continuesWith(reading)) {
      this.addGap();
      this.#stretch = new Stretch();
    }
    this.#stretch.add(reading);
    for (const chart of this.#charts) chart.add(reading.time, this.#stretch);
  }

  addGap() {
    this.#stretch = null;
    for (const chart of this.#charts) chart.add(Date.now() / 1000, null);
  }
}
