import { byId, setText, share } from "./dom.js";
import { size } from "./format.js";

export function drawMemory(reading) {
  const capacity = reading.value("kv_capacity_bytes");
  const used = reading.value("kv_used_bytes");
  const cached = reading.value("kv_cached_bytes");
  const uniform = reading.value("kv_uniform_bytes");
  const { headline, note } = describeSaving({ capacity, used, uniform });
  setText(byId("saved"), headline);
  setText(byId("saved-note"), note);

  const larger = Math.max(used, uniform);
  drawMeter("held", used, larger);
  drawMeter("uniform", uniform, larger);
  drawMeter("used", used, capacity);
  drawMeter("cached", cached, capacity);
  setText(byId("free"), size(reading.value("kv_free_bytes")));
  setText(byId("capacity"), size(capacity));
}

function drawMeter(id, bytes, whole) {
  setText(byId(id), size(bytes));
  byId(`${id}-bar`).style.width = share(bytes, whole);
}

function describeSaving({ capacity, used, uniform }) {
  if (!used) return { headline: size(capacity), note: "of cache is ready. No sequence is running." };
  if (used >= uniform) {
    return { headline: size(used), note: "is held, in whole pages. Savings come from windows and shared prefixes." };
  }
  return {
    headline: `${Math.round(100 - (100 * used) / uniform)}% saved`,
    note: `Windows and shared prefixes spare the running sequences ${size(uniform - used)}.`,
  };
}
