"""gpt-oss: a reply is a run of messages, each with a header that names its channel and any tool that it calls."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from transom.frontend.conversation.declarations import declaration, noted, unplain
from transom.frontend.conversation.messages import Message
from transom.frontend.conversation.tools import Json, Tool, Toolbox, to_json
from transom.frontend.formats.format import ChatFormat, ReplyStart, Turn, template_message
from transom.frontend.formats.parser import Parser
from transom.frontend.grammar.building import Grammar, literal

_START = "<|start|>"
_CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
_MESSAGE = "<|message|>"
_END = "<|end|>"
_ASSISTANT = f"{_START}assistant"
_EMPTY_THOUGHT = f"{_CHANNEL}analysis{_MESSAGE}{_END}{_ASSISTANT}"
_SCALARS = ("string", "number", "integer", "boolean")
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # the model knows three


class HarmonyFormat(ChatFormat):
    """OpenAI's Harmony, in which calls are JSON and tools are declared in TypeScript."""

    needed = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
    stop_tokens = ("<|return|>", "<|call|>")

    def thinking_variables(self, effort: str) -> Json:
        return super().thinking_variables(effort) | {"reasoning_effort": _EFFORTS.get(effort, effort)}

    def conversation(self, messages: list[Message], tools: list[Tool]) -> tuple[list[Json], list[Json]]:
        entries = [entry for message in messages for entry in _template_messages(message)]
        return entries, [declaration(tool, _shown_properties) for tool in tools]

    def shown_result(self, result: str) -> str:
        return to_json(result)

    def completed(self, text: str, variables: Mapping[str, Any]) -> str:
        """The model has no switch for thinking, so it is shown a thought that is already over."""
        if variables.get("enable_thinking") is False and text.endswith(_ASSISTANT):
            return text + _EMPTY_THOUGHT
        return text

    def reply_start(self, prompt: str) -> ReplyStart:
        return ReplyStart.ANSWERING if prompt.endswith(_EMPTY_THOUGHT) else ReplyStart.MAY_THINK

    def parser(self, turn: Turn, has_answer_grammar: bool) -> Parser:
        return _HarmonyParser(self.markers, turn)

    def reply_rule(self, turn: Turn, grammar: Grammar) -> str:
        """One call at most: the model ends its turn with each."""
        toolbox = turn.toolbox
        channel = self._token(_CHANNEL)
        message = self._token(_MESSAGE)
        next_message = f'{self._token(_END)} {self._token(_START)} "assistant"'
        answer = grammar.answer or "TEXT?"
        call = " | ".join(self._call_rule(tool, toolbox, grammar) for tool in toolbox.allowed)
        if turn.start is ReplyStart.CONTINUING:
            return f"TEXT? {next_message} ({call})" if toolbox.required else answer
        final = f'{channel} ("final" | "final " {self._token(_CONSTRAIN)} "json") {message} {answer}'
        preamble = f'({channel} "commentary" {message} TEXT? {next_message})?'
        if toolbox.required:
            ending = f"({call})"
        elif not call:
            ending = final
        elif grammar.answer:
            ending = f"({call} | {final})"
        else:
            ending = f"({preamble} ({call}) | {final})"
        if turn.start is ReplyStart.MAY_THINK:
            return f'({channel} "analysis" {message} TEXT? {next_message})? {ending}'
        return ending

    def _call_rule(self, tool: Tool, toolbox: Toolbox, grammar: Grammar) -> str:
        channel = self._token(_CHANNEL)
        recipient = f" to=functions.{tool.name}"
        header = f'{channel} {literal(f"commentary{recipient} ")} | {literal(recipient)} {channel} "commentary "'
        arguments = grammar.json_rule(grammar.arguments_schema(tool, toolbox))
        return f'({header}) {self._token(_CONSTRAIN)}? "json" {self._token(_MESSAGE)} {arguments}'


def _shown_properties(properties: Json) -> Json:
    return {name: _shown_parameter(each) for name, each in properties.items()}


def _shown_parameter(schema: Json) -> Json:
    """The template shows no description below a parameter's own, so that one takes all the notes."""
    unshown = _unshown(schema)
    description = unshown.pop("description", "")
    shown = schema | {"description": noted(description, unshown)}
    shown.pop("oneOf", None)  # it is in the notes, and the template fails on one whose default is no string
    if schema.get("enum") and not isinstance(schema.get("default", ""), str):
        shown["default"] = to_json(schema["default"])  # the template adds it to a string
    return shown


def _unshown(schema: Json) -> Json:
    """What is missing from the TypeScript type that the template writes for a plain schema."""
    kind = schema.get("type")
    unshown = unplain(schema)
    if schema.get("description"):
        unshown["description"] = schema["description"]
    if "enum" in schema and not (kind == "string" and all(isinstance(value, str) for value in schema["enum"])):
        unshown["enum"] = schema["enum"]
    items = schema.get("items")
    # The items of an array lose their enum, and become `any` if their type is long.
    if items and (kind != "array" or items.get("type") not in _SCALARS or "enum" in items or _unshown(items)):
        unshown["items"] = items
    properties = schema.get("properties", {})
    if kind == "object":
        properties = {name: rest for name, each in properties.items() if (rest := _unshown(each))}
    if properties:
        unshown["properties"] = properties
    return unshown


def _template_messages(message: Message) -> Iterator[Json]:
    """The template shows one call of a message, and a thought or text before it but not both."""
    if not message.calls:
        yield template_message(message)
    thought = "\n\n".join(filter(None, (message.reasoning, message.text)))
    for index, call in enumerate(message.calls):
        entry = {"role": "assistant", "content": [], "tool_calls": [{"name": call.name, "arguments": call.arguments}]}
        if thought and index == 0:
            entry["thinking"] = thought
        yield entry
        if call.result is not None:
            yield {"role": "tool", "content": [call.result]}


class _HarmonyParser(Parser):
    def __init__(self, markers: Mapping[int, str], turn: Turn) -> None:
        super().__init__(markers, parallel=turn.toolbox.parallel)
        self._header = None if turn.start is ReplyStart.CONTINUING else ""
        self._gaps = {False: "", True: ""}  # what will part the next text, or thought, from the one before
        self._written = False

    def read(self, text: str) -> None:
        if self._header is not None:
            self._header += text
        elif text := self._read_arguments(text):
            text = self._gaps[self.thinking] + text
            self._gaps[self.thinking] = ""
            self._written = True
            if self.thinking:
                self.output.reasoning += text
            else:
                self._say(text)

    def read_marker(self, marker: str) -> None:
        if marker == _MESSAGE and self._header is not None:
            header = self._header
            self._header = None
            if recipient := re.search(r"\bto=(?:functions\.)?(?!assistant\b)([^\s<]+)", header):
                self._begin_call(recipient[1])
            else:
                self.thinking = f"{_CHANNEL}analysis" in header
        elif self._header is not None:
            self._header += marker
        elif marker in (_END, _START, _CHANNEL):
            self._end_call()
            if self._written:
                self._gaps[self.thinking] += "\n\n"
            self._header = marker
            self.thinking = False
            self._written = False

    def finish(self, cut_short: bool) -> None:
        if self._header and "<|" not in self._header and not self._header.startswith(" to"):
            self._say(self._header)  # it wrote no header at all
        super().finish(cut_short)
