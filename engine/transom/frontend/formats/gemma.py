"""Gemma 4: `<|channel>thought\\n...<channel|>`, then text or `<|tool_call>call:NAME{...}<tool_call|>`."""

import re
from collections.abc import Mapping
from typing import Any

from transom.frontend.conversation.declarations import declaration, noted, unplain
from transom.frontend.conversation.messages import Message
from transom.frontend.conversation.tools import Json, Tool, Toolbox
from transom.frontend.formats.arguments import QUOTE_TOKEN, spelled_key
from transom.frontend.formats.format import ChatFormat, ReplyStart, Turn, reply_choice, template_message
from transom.frontend.formats.gemma_notation import GemmaNotation
from transom.frontend.formats.parser import Parser
from transom.frontend.grammar.building import Grammar, literal

_THOUGHT = "<|channel>"
_THOUGHT_END = "<channel|>"
_CALL = "<|tool_call>"
_CALL_END = "<tool_call|>"
_HEADING = "thought\n"
# Templates put a message's text after its results and then close the turn, which leaves the model no turn to go on
# in. So the text travels inside the first call's name, between two markers, and is moved to where the model wrote it.
_CARRIED_TEXT = re.compile("({0}call:){0}(.*?){0}".format(re.escape(_CALL)), re.DOTALL)
# Early templates skip a parameter whose name is also a keyword, such as `type`. So every name passes through them
# with this, which no caller's text can hold. It starts with a space to keep the names in the same order.
_NAME_SUFFIX = f" {_CALL_END}{_CALL_END}"


class GemmaFormat(ChatFormat):
    """Gemma 4's own notation, for every revision of its template."""

    needed = (_THOUGHT, _THOUGHT_END, _CALL, _CALL_END, QUOTE_TOKEN)
    stop_tokens = ("<turn|>", "<|tool_response>")

    def conversation(self, messages: list[Message], tools: list[Tool]) -> tuple[list[Json], list[Json]]:
        entries = [_template_message(message) for message in messages]
        return entries, [declaration(tool, _shown_properties) for tool in tools]

    def completed(self, text: str, variables: Mapping[str, Any]) -> str:
        return _CARRIED_TEXT.sub(r"\2\1", text.replace(_NAME_SUFFIX, ""))

    def reply_start(self, prompt: str) -> ReplyStart:
        if prompt.endswith(_THOUGHT + _HEADING):
            return ReplyStart.THINKING
        if prompt.endswith(_THOUGHT_END):
            return ReplyStart.CONTINUING
        return ReplyStart.MAY_THINK if "<|think|>" in prompt else ReplyStart.ANSWERING

    def parser(self, turn: Turn, has_answer_grammar: bool) -> Parser:
        return _GemmaParser(self.markers, turn)

    def reply_rule(self, turn: Turn, grammar: Grammar) -> str:
        begin = f"{self._token(_THOUGHT)} {literal(_HEADING)}"
        end = self._token(_THOUGHT_END)
        thought = {
            ReplyStart.MAY_THINK: f"({begin} TEXT? {end})?",
            ReplyStart.THINKING: f"TEXT? {end}",
            ReplyStart.ANSWERING: f"({begin} {end})?",  # the larger models write an empty one
            ReplyStart.CONTINUING: "",
        }[turn.start]
        calls = self._calls_rule(turn.toolbox, grammar)
        answer = reply_choice(turn.toolbox, grammar, calls=calls, text_then_calls=f"TEXT? {calls}")
        return f"{thought} {answer}"

    def _calls_rule(self, toolbox: Toolbox, grammar: Grammar) -> str:
        if not toolbox.allowed:
            return ""
        notation = GemmaNotation(grammar, self._token(QUOTE_TOKEN))
        each = " | ".join(
            f"{literal(f'call:{tool.name}')} {notation.rule(grammar.arguments_schema(tool, toolbox))}"
            for tool in toolbox.allowed
        )
        call = f"({self._token(_CALL)} ({each}) {self._token(_CALL_END)})"
        return grammar.rule(f"{call}+" if toolbox.parallel else call)


def _shown_properties(properties: Json) -> Json:
    return {spelled_key(str(name)) + _NAME_SUFFIX: _shown_parameter(each) for name, each in properties.items()}


def _shown_parameter(schema: Json) -> Json:
    """Templates show every parameter's description, but `enum`, `items` and `properties` only under one type each."""
    shown = dict(schema)
    unshown = unplain(schema)
    if "$ref" in schema:
        unshown["$ref"] = schema["$ref"]
    for keyword, kind in (("enum", "string"), ("items", "array"), ("properties", "object")):
        if keyword in schema and schema.get("type") != kind:
            unshown[keyword] = shown.pop(keyword)
    if unshown:
        shown["description"] = noted(schema.get("description", ""), unshown)
    if "properties" in shown:
        shown["properties"] = _shown_properties(shown["properties"])
    if "properties" in shown.get("items", ()):  # the other keywords of an array's items are all shown as they are
        shown["items"] = shown["items"] | {"properties": _shown_properties(shown["items"]["properties"])}
    return shown


def _template_message(message: Message) -> Json:
    entry = template_message(message)
    if message.reasoning:
        entry["reasoning"] = message.reasoning
    if not message.calls:
        return entry
    functions = [{"name": call.name, "arguments": _with_spelled_keys(call.arguments)} for call in message.calls]
    functions[0]["name"] = f"{_CALL}{message.text.strip()}{_CALL}{functions[0]['name']}"
    # Every revision of the template reads results from here; the first knows no tool role.
    results = [{"name": call.name, "response": call.result} for call in message.calls if call.result is not None]
    return entry | {"content": [], "tool_calls": [{"function": each} for each in functions], "tool_responses": results}


def _with_spelled_keys(value: Any) -> Any:
    """Templates write a call's keys as they are, with no quotes."""
    if isinstance(value, Mapping):
        return {spelled_key(str(key)): _with_spelled_keys(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_spelled_keys(each) for each in value]
    return value


class _GemmaParser(Parser):
    def __init__(self, markers: Mapping[int, str], turn: Turn) -> None:
        super().__init__(markers, parallel=turn.toolbox.parallel)
        self.thinking = turn.start is ReplyStart.THINKING
        self._heading: str | None = None  # of a thought or a call, until it is whole
        self._held_newline = ""  # the template adds one before the end of a thought

    def read(self, text: str) -> None:
        if self._heading is not None:
            text = self._after_heading(self._heading + text)
        if self.thinking:
            thought = self._held_newline + text
            self._held_newline = "\n" if thought.endswith("\n") else ""
            self.output.reasoning += thought.removesuffix("\n")
        else:
            self._say(self._read_arguments(text))

    def read_marker(self, marker: str) -> None:
        if self._arguments and marker == QUOTE_TOKEN:
            self._write_arguments(self._arguments.read_quote_token())
        elif marker == QUOTE_TOKEN or (self._arguments and self._arguments.in_token_string):
            self.read(marker)
        else:
            self.finish(cut_short=False)
            self.thinking = marker == _THOUGHT
            self._held_newline = ""
            self._heading = "" if marker in (_THOUGHT, _CALL) else None

    def finish(self, cut_short: bool) -> None:
        if self._heading and not (cut_short or self.thinking):  # a call with no arguments, or no call at all
            if bare := re.fullmatch(r"\s*call:(\S+)\s*", self._heading):
                self._begin_call(bare[1])
            else:
                self._say(self._heading)
        self._heading = None
        super().finish(cut_short)

    def _after_heading(self, text: str) -> str:
        name, brace, rest = text.partition("{")
        whole = not _HEADING.startswith(text) if self.thinking else bool(brace)
        self._heading = None if whole else text
        if not whole:
            return ""
        if self.thinking:
            return text.removeprefix(_HEADING)
        self._begin_call(name.strip().removeprefix("call:"))
        return brace + rest
