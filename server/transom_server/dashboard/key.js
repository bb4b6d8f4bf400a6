import { byId, setText } from "./dom.js";

/** The API key, which is asked for once the server wants one, and is kept only by the open page. */
export class Key {
  isRefused = false;
  #value = "";

  constructor() {
    byId("key").addEventListener("change", () => this.#take());
    byId("key-form").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#take();
    });
  }

  get headers() {
    // A header is bytes, and the server compares the key's UTF-8.
    const bytes = Array.from(new TextEncoder().encode(this.#value), (byte) => String.fromCharCode(byte));
    return this.#value ? { Authorization: `Bearer ${bytes.join("")}` } : {};
  }

  /** Returns what the user is told. */
  noteRefused() {
    const message = this.#value ? "That key is wrong." : "This server needs its API key.";
    this.isRefused = true;
    byId("key-form").hidden = false;
    this.#say(message, { isProblem: Boolean(this.#value) });
    return message;
  }

  noteAccepted() {
    this.isRefused = false;
    this.#say(this.#value ? "The key is right." : "", { isProblem: false });
    if (!this.#value) byId("key-form").hidden = true;
  }

  #take() {
    this.#value = byId("key").value.trim();
    this.isRefused = false;
  }

  #say(message, { isProblem }) {
    setText(byId("key-note"), message);
    byId("key-note").classList.toggle("problem", isProblem);
  }
}
