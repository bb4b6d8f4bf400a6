// Whether the figures on the page can be believed.

import { byId, setText } from "./dom.js";
import { count } from "./format.js";

const STALLED_SECONDS = 3; // a working engine is heard from twice a second

const UNANSWERED = {
  label: "no answer",
  warning: "No answer from the server.",
  isStale: true,
};

/** `refusal` is what `/health` said, if it failed. */
export function stateOf(reading, refusal) {
  const silence = reading.value("engine_silent_seconds");
  if (refusal) return { label: "not taking work", warning: refusal, isStale: silence >= STALLED_SECONDS };
  if (silence < STALLED_SECONDS) return { label: "live", warning: "", isStale: false };
  return {
    label: "stalled",
    warning: `The engine has made no progress for ${count(silence)} seconds. The figures below are stale.`,
    isStale: true,
  };
}

export function unansweredState(lastReading) {
  if (!lastReading) return UNANSWERED;
  const since = new Date(1000 * lastReading.time).toLocaleTimeString();
  return { ...UNANSWERED, warning: `No answer from the server since ${since}. The figures below are stale.` };
}

export function drawState({ label, warning, isStale }) {
  setText(byId("status"), label);
  setText(byId("warning"), warning);
  byId("warning").hidden = !warning;
  document.body.classList.toggle("troubled", Boolean(warning));
  document.body.classList.toggle("stale", isStale);
}

export function drawIdentity({ model, version }) {
  setText(byId("model"), model);
  setText(byId("version"), version);
  document.title = `${model} · Transom`;
}
