// The table of running and recent requests.

import { Problem } from "./api.js";
import { byId, replaceAll, setText, tableRow } from "./dom.js";
import { count, duration, size } from "./format.js";

const OUTCOMES = { stop: "done", length: "done, at its limit" };

export async function refreshRequests(api, key) {
  if (key.isRefused) {
    // Asking again would only fill the server's log with refusals.
    drawRows([], "Give the API key to see them.");
    return;
  }
  try {
    const list = await api.get("dashboard/requests");
    drawRows(list.active.concat(list.recent).map(requestRow), summaryOf(list));
  } catch (error) {
    if (error instanceof Problem) drawRows([], error.message);
    else setText(byId("requests-note"), "The list could not be read, and is stale.");
  }
}

function drawRows(rows, note) {
  const table = byId("request-table");
  const selection = getSelection();
  if (rows.length && !selection.isCollapsed && table.contains(selection.anchorNode)) {
    setText(byId("requests-note"), "paused while text is selected");
    return;
  }
  setText(byId("requests-note"), note);
  replaceAll(byId("request-rows"), rows);
  table.hidden = !rows.length;
}

function summaryOf({ active, active_count: total, recent }) {
  if (!total && !recent.length) return "None yet.";
  const listed = active.length < total ? ` (${count(active.length)} listed)` : "";
  return `${count(total)} under way${listed}, ${count(recent.length)} recent`;
}

function requestRow(request) {
  const failure = request.error && `${request.status} ${request.error.replaceAll("_", " ")}`;
  const cells = [
    request.request_id,
    request.state ?? failure ?? OUTCOMES[request.outcome] ?? request.outcome,
    count(request.prompt_tokens),
    count(request.cached_tokens),
    count(request.output_tokens),
    size(request.cache_bytes),
    size(request.held_bytes),
    duration(request.queue_seconds),
    duration(request.ttft_seconds),
    duration(request.seconds),
  ];
  return tableRow(cells, request.state ?? (failure ? "failed" : ""));
}
