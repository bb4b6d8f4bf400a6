// Reads the server once a second, and hands each reading to the parts of the page.

import { Api } from "./api.js";
import { Charts } from "./charts.js";
import { Key } from "./key.js";
import { LayerPlot } from "./layers.js";
import { drawMemory } from "./memory.js";
import { PromptBox } from "./prompt.js";
import { refreshRequests } from "./requests.js";
import { drawIdentity, drawState, stateOf, unansweredState } from "./status.js";

const PAUSE_MILLISECONDS = 1000;

const key = new Key();
const api = new Api(key);
const charts = new Charts();
const layers = new LayerPlot();
let lastReading = null;

async function ask() {
  try {
    const [reading, refusal] = await Promise.all([api.reading(), api.refusal()]);
    return { reading, state: stateOf(reading, refusal) };
  } catch {
    return { reading: null, state: unansweredState(lastReading) };
  }
}

async function refresh() {
  const { reading, state } = await ask();
  drawState(state);
  if (state.isStale) charts.addGap();
  else charts.add(reading);
  if (!reading) return;
  if (!reading.isOfSameServer(lastReading)) key.isRefused = false; // the new one may want another key, or none
  lastReading = reading;
  drawIdentity(reading);
  layers.draw(reading);
  drawMemory(reading);
  await refreshRequests(api, key);
}

function keepRefreshing() {
  refresh().finally(() => setTimeout(keepRefreshing, PAUSE_MILLISECONDS));
}

new PromptBox(api);
keepRefreshing();
