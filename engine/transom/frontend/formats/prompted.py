"""For every other template: tools are described in the system prompt, and called as JSON between two tags.

A thought is read where the template and the tokenizer have tags for one.
"""

import re
from collections.abc import Iterator, Mapping

from transom.frontend.conversation.messages import Message, joined_parts
from transom.frontend.conversation.tools import Json, Tool, Toolbox, arguments_object, to_json
from transom.frontend.formats.format import ChatFormat, ReplyStart, Turn, reply_choice, template_message
from transom.frontend.formats.parser import Parser
from transom.frontend.grammar.building import Grammar, literal
from transom.frontend.tokenizer.tokenizer import THOUGHT_TAGS, Tokenizer

_CALL = "<tool_call>"
_CALL_END = "</tool_call>"
_RESULT_END = "</tool_response>"
_INSTRUCTIONS = f"""You can call these tools:
%s

To call a tool, write this, once for each call, and then end your turn:
{_CALL}
{{"name": "TOOL_NAME", "arguments": {{"PARAMETER": "VALUE"}}}}
{_CALL_END}
Each result comes back inside <tool_response> tags. When you need no tool, answer as usual."""
_HEADING = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_LONGEST_HEADING = 512


class PromptedFormat(ChatFormat):
    """Calls for a model that has no notation of its own, or one that is not read here."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        known = (tags for tags in THOUGHT_TAGS if None not in map(tokenizer.token_id, tags))
        self._tags: tuple[str, ...] = next((tags for tags in known if tags[1] in template), ())
        super().__init__(tokenizer, (*self._tags, _CALL, _CALL_END))
        self.foreign_ids = tokenizer.token_ids(("[TOOL_CALLS]", "<|python_tag|>"))

    def conversation(self, messages: list[Message], tools: list[Tool]) -> tuple[list[Json], list[Json]]:
        entries = [entry for message in messages for entry in self._template_messages(message)]
        if tools:
            listed = ({"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools)
            system = entries.pop(0)["content"] if entries[0]["role"] == "system" else []
            parts = joined_parts([*system, _INSTRUCTIONS % "\n".join(map(to_json, listed))], "\n\n")
            entries.insert(0, {"role": "system", "content": parts})
        return entries, []

    def shown_result(self, result: str) -> str:
        """A result cannot close its own tag."""
        return result.replace(_RESULT_END, _RESULT_END.replace("/", "\\/"))

    def reply_start(self, prompt: str) -> ReplyStart:
        if not self._tags or prompt.rstrip().endswith(self._tags[1]):
            return ReplyStart.ANSWERING
        return ReplyStart.THINKING if prompt.rstrip().endswith(self._tags[0]) else ReplyStart.MAY_THINK

    def parser(self, turn: Turn, has_answer_grammar: bool) -> Parser:
        end_text = None if has_answer_grammar else turn.end_text  # a grammar says itself where an answer ends
        if not (self._tags or turn.toolbox.allowed):
            return Parser(end_text=end_text)
        return _PromptedParser(
            self.markers, turn, tags=self._tags, has_answer_grammar=has_answer_grammar, end_text=end_text
        )

    def reply_rule(self, turn: Turn, grammar: Grammar) -> str:
        after_tag = _rule_after_first_tag(turn.toolbox, grammar)
        text = grammar.terminal(f"/(?s:.+)/ & ~/(?s:.*){_CALL}(?s:.*)/")
        text_and_tag = grammar.rule(f"/(?s:.*){_CALL}/", "[lazy]")
        answer = reply_choice(
            turn.toolbox,
            grammar,
            calls=f"{literal(_CALL)} {after_tag}",
            text_then_calls=f"{text_and_tag} {after_tag}",
            text=f"{text}?",
        )
        return f"{self._thought_rule(turn.start)} {answer}"

    def _thought_rule(self, start: ReplyStart) -> str:
        if start not in (ReplyStart.THINKING, ReplyStart.MAY_THINK):
            return ""
        begin, end = map(self._token, self._tags)
        return f"TEXT? {end}" if start is ReplyStart.THINKING else f"({begin} TEXT? {end})?"

    def _template_messages(self, message: Message) -> Iterator[Json]:
        entry = template_message(message)
        if message.calls:
            calls = [to_json({"name": call.name, "arguments": call.arguments}) for call in message.calls]
            lines = [message.text, *(f"{_CALL}\n{call}\n{_CALL_END}" for call in calls)]
            entry["content"] = ["\n".join(filter(None, lines))]
        yield entry
        results = [
            f"<tool_response name={to_json(call.name)}>\n{self.shown_result(call.result)}\n{_RESULT_END}"
            for call in message.calls
            if call.result is not None
        ]
        if results:
            yield {"role": "user", "content": ["\n".join(results)]}


def _rule_after_first_tag(toolbox: Toolbox, grammar: Grammar) -> str:
    """The rest of the first call, and any further calls."""
    if not toolbox.allowed:
        return ""
    each = " | ".join(
        literal(f'\n{{"name": "{tool.name}", "arguments": ')
        + f" {grammar.json_rule(grammar.arguments_schema(tool, toolbox))}"
        for tool in toolbox.allowed
    )
    closing = literal(f"}}\n{_CALL_END}")
    body = grammar.rule(f"({each}) {closing}")
    next_tag = literal(f"\n{_CALL}")
    return f"{body} ({next_tag} {body})*" if toolbox.parallel else body


class _PromptedParser(Parser):
    def __init__(
        self,
        markers: Mapping[int, str],
        turn: Turn,
        *,
        tags: tuple[str, ...],
        has_answer_grammar: bool,
        end_text: str | None,
    ) -> None:
        super().__init__(markers, parallel=turn.toolbox.parallel, end_text=end_text)
        self.thinking = turn.start is ReplyStart.THINKING
        self._tags = tags
        self._has_answer_grammar = has_answer_grammar
        self._finds_calls = bool(turn.toolbox.allowed)
        self._expects_call = turn.toolbox.required
        self._held = ""
        self._opener = ""  # a call's tag, with the space before it
        self._state = self._in_text

    def read(self, text: str) -> None:
        if self.thinking:
            self.output.reasoning += text
            return
        self._held += text
        while self._held and not self.complete and self._state():
            pass

    def read_marker(self, marker: str) -> None:
        if marker not in self._tags or self._arguments:
            self.read(marker)
        else:
            self.thinking = marker == self._tags[0]
            self._between_parts = not self._has_answer_grammar

    def finish(self, cut_short: bool) -> None:
        if self._state == self._in_heading and not cut_short:
            self._read_whole_call(self._held, "")
        elif self._state == self._in_text and not (cut_short and self._expects_call):
            self._say(self._held)
        super().finish(cut_short)

    # Each state reads what it can of the held text, and says whether another should look at the rest.

    def _in_text(self) -> bool:
        text, tag, rest = self._held.partition(_CALL)
        start = text.rfind("<")
        if not tag and start >= 0 and _CALL.startswith(text[start:]):
            text = text[:start]
        if text.strip() and self._has_answer_grammar:  # a structured answer has begun, so all the rest is its text
            self._finds_calls = False
        if not self._finds_calls:
            self._say(self._held)
            self._held = ""
            return False
        said = text.rstrip()  # space before a call is no part of the answer
        self._say(said)
        if not tag:
            self._held = self._held[len(said) :]
            return False
        self._opener = text[len(said) :] + tag
        self._held = rest
        self._state = self._in_heading
        return True

    def _in_heading(self) -> bool:
        if heading := _HEADING.match(self._held, endpos=_LONGEST_HEADING):
            self._begin_call(heading[1])
            self._held = self._held[heading.end() :]
            self._state = self._in_arguments
        elif self._held.lstrip()[:1] not in ("", "{"):  # the tag was only mentioned
            self._say(self._opener)
            self._state = self._in_text
        elif _CALL_END in self._held:
            body, tag, self._held = self._held.partition(_CALL_END)
            self._read_whole_call(body, tag)
            self._state = self._in_text
        return self._state != self._in_heading

    def _in_arguments(self) -> bool:
        self._held = self._read_arguments(self._held)
        if self._held:  # they are whole, and so is the object around them
            self._state = self._at_closing_tag
        return bool(self._held)

    def _at_closing_tag(self) -> bool:
        if _CALL_END.startswith(self._held):
            return False
        self._held = self._held.removeprefix(_CALL_END)
        self._state = self._in_text
        return True

    def _read_whole_call(self, body: str, closing_tag: str) -> None:
        """One whose name does not come first, or that has no arguments. If it is no call, it is text."""
        call = arguments_object(body)
        arguments = call.get("arguments") or call.get("parameters") or {}
        if isinstance(call.get("name"), str):
            self._begin_call(call["name"])
            self._read_arguments(arguments if isinstance(arguments, str) else to_json(arguments))
            self._end_call()
        else:
            self._say(self._opener + body + closing_tag)
