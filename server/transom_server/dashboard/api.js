import { Reading } from "./reading.js";

const PATIENCE_MILLISECONDS = 3000;

/** A failure whose message is written for the user. */
export class Problem extends Error {}

/** The server that served the page. Paths are relative, so that it works behind a proxy's prefix. */
export class Api {
  #key;

  constructor(key) {
    this.#key = key;
  }

  async reading() {
    const response = await fetch("metrics", { signal: impatience() });
    return new Reading(await response.text());
  }

  /** Why the server takes no work, or nothing if it does. */
  async refusal() {
    const response = await fetch("health", { signal: impatience() });
    return response.ok ? "" : messageOf(response);
  }

  async get(path) {
    const response = await this.#call(path, { signal: impatience() });
    return response.json();
  }

  post(path, body, signal) {
    return this.#call(path, { method: "POST", body: JSON.stringify(body), signal });
  }

  async #call(path, { method, body, signal }) {
    const headers = new Headers(this.#key.headers);
    if (body) headers.set("Content-Type", "application/json");
    const response = await fetch(path, { method, body, signal, headers });
    if (!response.ok) throw new Problem(await this.#explain(response));
    this.#key.noteAccepted();
    return response;
  }

  async #explain(response) {
    switch (response.status) {
      case 401:
        return this.#key.noteRefused();
      case 403:
        return (
          "The server takes no prompts from a page opened by this name. " +
          `Start it with --allowed-origins ${location.origin}, or open it by its IP address.`
        );
      case 429:
        return `The server is busy. ${await messageOf(response)}`;
      default:
        return messageOf(response);
    }
  }
}

/** The chunks of a streamed reply. */
export async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) throw new Problem("The reply broke off: the connection closed.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      const data = line.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Problem(`The reply broke off. ${chunk.error.message}`);
      yield chunk;
    }
  }
}

function impatience() {
  return AbortSignal.timeout(PATIENCE_MILLISECONDS);
}

/** A proxy's error page is not JSON. */
async function messageOf(response) {
  const body = await response.json().catch(() => null);
  return body?.error?.message ?? `The server, or a proxy before it, answered with status ${response.status}.`;
}
