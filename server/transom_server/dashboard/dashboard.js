// Text from the server or the user only ever goes into textContent.
const HISTORY_SECONDS = 120;
const SMOOTHING_SECONDS = 10;
const REPLY_TOKENS = 256;

const $ = (id) => document.getElementById(id);
const history = [];

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(1, Math.abs(bytes))) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

function parseMetrics(text) {
  const metrics = { time: performance.now() / 1000, layers: [] };
  for (const [, name, value] of text.matchAll(/^transom_(\w+) (\S+)$/gm)) metrics[name] = +value;
  for (const [, kind, layer, bytes] of text.matchAll(/^transom_kv_layer_bytes\{kind="(\w+)",layer="(\d+)"\} (\S+)$/gm)) {
    metrics.layers[layer] = { kind, bytes: +bytes };
  }
  return metrics;
}

function drawLayers({ layers }) {
  const tallest = Math.max(...layers.map((layer) => layer.bytes));
  $("tallest").textContent = tallest ? `The tallest bar is ${size(tallest)}.` : "No sequence is running.";
  $("layers").replaceChildren(...layers.map(({ kind, bytes }, index) => {
    const [column, bar] = [element("div", kind), element("b", "")];
    column.title = `Layer ${index}, ${kind}: ${size(bytes)}`;
    bar.style.height = `${(90 * bytes) / (tallest || 1)}%`;
    column.append(bar, element("span", "", index));
    return column;
  }));
}

function drawMemory(metrics) {
  for (const part of ["used", "cached", "free"]) {
    const bytes = metrics[`kv_${part}_bytes`];
    $("memory").querySelector(`.${part}`).style.width = `${(100 * bytes) / metrics.kv_capacity_bytes}%`;
    $(part).textContent = `${part} ${size(bytes)}`;
  }
  const { kv_uniform_bytes: uniform, kv_used_bytes: used } = metrics;
  $("saved").textContent = uniform > used ? `${size(uniform - used)} saved (${Math.round(100 - (100 * used) / uniform)}%)` : "Nothing saved yet";
  $("uniform").textContent = `With every layer global and nothing shared, the running sequences would hold ${size(uniform)}.`;
}

// A series is a function of one reading and of the reading a few seconds before it.
const growth = (top, bottom) => (now, then) => (now[top] - then[top]) / (now[bottom] - then[bottom]);
const mean = (name) => growth(`${name}_seconds_sum`, `${name}_seconds_count`);
const CHARTS = {
  queue: { running: (now) => now.requests_running, waiting: (now) => now.requests_waiting },
  throughput: { generated: growth("generated_tokens_total", "time"), prompt: growth("prompt_tokens_total", "time") },
  "first-token": { mean: mean("time_to_first_token") },
  "inter-token": { mean: mean("inter_token") },
};

function drawChart(section, series) {
  const latest = history.at(-1).time;
  const curves = Object.values(series).map((read) => history
    .map((now) => [now.time, read(now, history.find((then) => then.time >= now.time - SMOOTHING_SECONDS))])
    .filter(([, value]) => Number.isFinite(value) && value >= 0));
  const top = Math.max(0, ...curves.flat().map(([, value]) => value)) || 1;
  const brief = (value) => (value === undefined ? "–" : (+value.toPrecision(3)).toLocaleString("en"));
  const inks = ["first", "second"];
  section.querySelector(".chart span").textContent = brief(top);
  section.querySelector(".key").replaceChildren(
    ...Object.keys(series).map((name, i) => element("i", inks[i], `${name} ${brief(curves[i].at(-1)?.[1])}`)),
  );
  section.querySelector("svg").replaceChildren(...curves.map((points, i) => {
    const line = document.createElementNS("http://www.w3.org/2000/svg", "polyline");
    const place = ([time, value]) => `${100 - (100 * (latest - time)) / HISTORY_SECONDS},${100 - (100 * value) / top}`;
    line.setAttribute("points", points.map(place).join(" "));
    line.classList.add(inks[i]);
    return line;
  }));
}

async function refresh() {
  try {
    const [health, scrape] = await Promise.all([fetch("health"), fetch("metrics")]);
    if (!scrape.ok) throw new Error(scrape.statusText);
    const metrics = parseMetrics(await scrape.text());
    history.push(metrics);
    while (history[0].time < metrics.time - HISTORY_SECONDS) history.shift();
    drawLayers(metrics);
    drawMemory(metrics);
    for (const [id, series] of Object.entries(CHARTS)) drawChart($(id), series);
    $("status").textContent = health.ok ? "live" : "not taking work";
  } catch {
    $("status").textContent = "no answer from the server";
  }
  setTimeout(refresh, 1000);
}

async function api(path, body) {
  const headers = { "Content-Type": "application/json", ...($("key").value && { Authorization: `Bearer ${$("key").value}` }) };
  const response = await fetch(path, { headers, ...(body && { method: "POST", body: JSON.stringify(body) }) });
  if (response.status === 401) $("key").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function describeModel() {
  const [model] = (await (await api("v1/models")).json()).data;
  $("model").textContent = model.id;
  return model;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let part, rest = ""; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

async function ask(text) {
  const { inputs } = await describeModel();
  const shared = { stream: true, stream_options: { include_usage: true }, return_token_ids: true, max_tokens: REPLY_TOKENS };
  const readable = inputs.includes("text"); // with no tokenizer, bytes stand in for tokens and ids are shown
  const response = await (inputs.includes("chat")
    ? api("v1/chat/completions", { ...shared, messages: [{ role: "user", content: text }] })
    : api("v1/completions", { ...shared, prompt: readable ? text : [...new TextEncoder().encode(text)] }));
  for await (const { error, usage, choices } of events(response)) {
    if (error) throw new Error(error.message);
    for (const choice of choices) $("reply").append(readable ? (choice.text ?? choice.delta.content) : `${choice.token_ids} `);
    if (usage) {
      const cached = usage.prompt_tokens_details.cached_tokens;
      $("usage").textContent = `${usage.prompt_tokens} tokens in (${cached} cached), ${usage.completion_tokens} out`;
    }
  }
}

$("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  $("reply").textContent = $("usage").textContent = "";
  $("send").disabled = true;
  await ask($("prompt").value).catch((error) => { $("usage").textContent = error.message; });
  $("send").disabled = false;
});

for (const id of Object.keys(CHARTS)) $(id).append($("chart").content.cloneNode(true));
describeModel().catch(() => {}); // a key may be needed; sending a prompt reports that
refresh();
