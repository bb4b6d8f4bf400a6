import { Problem, chunksOf } from "./api.js";
import { byId } from "./dom.js";
import { count } from "./format.js";

/** The form that sends one prompt, and shows its reply as it comes. */
export class PromptBox {
  #api;
  #sending = null;

  constructor(api) {
    this.#api = api;
    byId("try").addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#sending) this.#send();
    });
    byId("prompt").addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("try").requestSubmit();
    });
    byId("stop").addEventListener("click", () => this.#sending.abort());
  }

  async #send() {
    for (const id of ["thoughts", "reply", "usage"]) byId(id).textContent = "";
    byId("thinking").hidden = true;
    showEnding("");
    this.#setSending(new AbortController());
    try {
      await this.#ask();
    } catch (error) {
      if (this.#sending.signal.aborted) showEnding("Stopped.");
      else showEnding(error instanceof Problem ? error.message : "No answer from the server.", "problem");
    }
    this.#setSending(null);
  }

  /** A disabled button would drop the keyboard's focus, so it moves to the other. */
  #setSending(controller) {
    const enabled = byId(controller ? "stop" : "send");
    const disabled = byId(controller ? "send" : "stop");
    this.#sending = controller;
    enabled.disabled = false;
    if (document.activeElement === disabled) enabled.focus();
    disabled.disabled = true;
  }

  async #ask() {
    const models = await this.#api.get("v1/models");
    const model = models.data[0];
    const limit = byId("limit").valueAsNumber;
    const { path, body } = requestFor(model, limit);
    const response = await this.#api.post(path, body, this.#sending.signal);
    const id = `Request ${response.headers.get("X-Request-Id")}`;
    byId("usage").textContent = id;
    let wasCut = false;
    for await (const { choices, usage } of chunksOf(response)) {
      for (const choice of choices) {
        showPiece(choice);
        wasCut ||= choice.finish_reason === "length";
      }
      if (usage) {
        byId("usage").textContent = `${describeUsage(usage)}. ${id}`;
        if (wasCut) showEnding(explainCut({ length: usage.completion_tokens, limit, model }));
      }
    }
  }
}

function requestFor(model, limit) {
  const text = byId("prompt").value;
  const body = { stream: true, stream_options: { include_usage: true }, max_tokens: limit };
  if (model.inputs.includes("chat")) {
    body.messages = [{ role: "user", content: text }];
    if (byId("think").checked) body.reasoning_effort = "medium";
    return { path: "v1/chat/completions", body };
  }
  if (model.inputs.includes("text")) {
    body.prompt = text;
  } else {
    // With no tokenizer, bytes stand in for tokens, and the reply is shown as ids.
    body.prompt = Array.from(new TextEncoder().encode(text));
    body.return_token_ids = true;
  }
  return { path: "v1/completions", body };
}

function showPiece({ delta, text, token_ids: ids }) {
  if (delta?.reasoning) {
    byId("thinking").hidden = false;
    byId("thoughts").append(delta.reasoning);
  }
  const piece = ids ? ids.map((id) => `${id} `).join("") : (text ?? delta.content);
  if (piece) byId("reply").append(piece);
}

function showEnding(text, className = "") {
  byId("ending").textContent = text;
  byId("ending").className = className;
}

function describeUsage(usage) {
  const cached = count(usage.prompt_tokens_details.cached_tokens);
  return `${count(usage.prompt_tokens)} tokens in (${cached} cached), ${count(usage.completion_tokens)} out`;
}

function explainCut({ length, limit, model }) {
  if (length >= limit) return `Cut at ${count(limit)} tokens. Raise “Longest reply” for more.`;
  return `Cut because the prompt and the reply fill the model's context of ${count(model.max_model_len)} tokens.`;
}
