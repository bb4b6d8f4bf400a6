// Text from the server or the user only ever goes into `textContent`.

export function byId(id) {
  return document.getElementById(id);
}

export function element(tag, className, text = "") {
  const made = document.createElement(tag);
  made.className = className;
  made.textContent = text;
  return made;
}

/** Leaves text that is right alone, so that a screen reader does not say it again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function replaceAll(parent, children) {
  parent.replaceChildren();
  for (const child of children) parent.append(child);
}

export function legendEntry(className, label, figure) {
  const entry = element("li", className, `${label} `);
  entry.append(element("b", "", figure));
  return entry;
}

export function tableRow(cells, className = "") {
  const row = element("tr", className);
  for (const cell of cells) row.append(element("td", "", cell));
  return row;
}

/** As a CSS length. */
export function share(part, whole) {
  return whole ? `${(100 * part) / whole}%` : "0%";
}
