const KEPT_SECONDS = 30;
const RATE_SECONDS = 5;
const LONGEST_PAUSE_SECONDS = 5; // a hidden tab is woken seldom

/** The latest readings of one server, with no outage between them, so that their differences mean something. */
export class Stretch {
  #readings = [];

  get latest() {
    return this.#readings.at(-1);
  }

  continuesWith(reading) {
    return reading.isOfSameServer(this.latest) && reading.time - this.latest.time < LONGEST_PAUSE_SECONDS;
  }

  add(reading) {
    this.#readings.push(reading);
    this.#readings = this.#since(KEPT_SECONDS);
  }

  /** A counter's growth each second; NaN until there are two readings. */
  rate(name) {
    const first = this.#since(RATE_SECONDS)[0];
    return (this.latest.value(name) - first.value(name)) / (this.latest.time - first.time);
  }

  /** Of what a histogram has gained, estimated as Prometheus does; NaN if it has gained nothing. */
  percentile(name, rank) {
    const before = this.#readings[0].samples(`${name}_bucket`);
    const buckets = this.latest.samples(`${name}_bucket`).map((sample, index) => ({
      bound: Number(sample.labels.le),
      total: sample.value - before[index].value,
    }));
    const wanted = (buckets.at(-1).total * rank) / 100;
    if (!wanted) return NaN;
    const index = buckets.findIndex((bucket) => bucket.total >= wanted);
    const below = buckets[index - 1] ?? { bound: 0, total: 0 };
    const bucket = buckets[index];
    if (index === buckets.length - 1) return below.bound; // the last has no upper bound
    return below.bound + ((bucket.bound - below.bound) * (wanted - below.total)) / (bucket.total - below.total);
  }

  #since(seconds) {
    return this.#readings.filter((reading) => reading.time >= this.latest.time - seconds);
  }
}
