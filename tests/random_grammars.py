"""Schemas and grammars of every kind, from the ordinary to the absurd."""

import dialogues

_NUMBERS = [0, 1, -1, 2, 7, 0.5, -0.1, 1e-9, 1e308, 2**31, 2**53 + 1, 2**63 - 1, -(2**63), 2**64, 10**30]
_TYPES = ["string", "integer", "number", "object", "array", "null", "boolean"]
_FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
_NOISE = [*'()[]{}|*+?"/\\^$~&%<>\n\0', "{9999999}", "%json {}", "<[1]>", "[lazy]", "[max_tokens=2]", "é", "(?i)"]


def schema(rng, depth=0):
    if depth == 0 and rng.random() < 0.2:
        return dialogues.random_schema(rng)
    if depth > 2:
        return rng.choice([{"type": "null"}, {"type": "boolean"}, {"enum": [1, "a"]}])

    def inner():
        return schema(rng, depth + 1)

    def small():
        return rng.randint(0, 3)

    def number():
        return rng.choice(_NUMBERS)

    kinds = {
        "string": {
            "format": lambda: rng.choice(_FORMATS),
            "pattern": lambda: f"^{regex(rng)}$",
            "minLength": small,
            "maxLength": lambda: rng.choice([1, 4, 12, 30]),
        },
        "integer": dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], number)
        | {"multipleOf": lambda: rng.choice([1, 3, 10, 2**31])},
        "array": {"items": inner, "prefixItems": lambda: [inner()], "minItems": small, "maxItems": small},
        "object": {
            "properties": lambda: {"a": inner(), "b": inner()},
            "required": lambda: rng.sample("abc", small()),
            "additionalProperties": lambda: rng.choice([False, inner()]),
            "patternProperties": lambda: {"^[x-z]$": inner()},
            "minProperties": small,
            "maxProperties": small,
        },
    }
    anywhere = {
        "const": number,
        "enum": lambda: [number(), "é", None],
        "anyOf": lambda: [inner(), inner()],
        "oneOf": lambda: [inner(), inner()],
        "allOf": lambda: [inner(), inner()],
        "$ref": lambda: rng.choice(["#/properties/a", "#/items", "#/lost"]) if depth == 0 else "#/lost",
        "type": lambda: rng.sample(_TYPES, 2),
    }
    kind = rng.choice(list(kinds))
    made = {"type": kind} | {key: make() for key, make in kinds[kind].items() if rng.random() < 0.35}
    return made | {key: make() for key, make in anywhere.items() if rng.random() < 0.04}


def regex(rng, depth=0):
    if depth > 2 or rng.random() < 0.3:
        return rng.choice(["a", "b", "the", "[a-c]", "[^a]", ".", "[0-9]", " ", "é"])
    left, right = regex(rng, depth + 1), regex(rng, depth + 1)
    return rng.choice([left + right, f"({left}|{right})", f"({left})" + rng.choice(["*", "+", "?", "{2,5}", "{30}"])])


def _rules(rng, terminal):
    names = ["r0", "r1", "r2"]

    def item():
        return rng.choice([*names, '"a"', '"b"', '"the"', '" "', terminal(), terminal()]) + rng.choice(
            [*"*+?", *[""] * 6]
        )

    def body():
        return " | ".join([*(" ".join(item() for _ in range(rng.randint(1, 3))) for _ in range(2)), terminal()])

    return {name: body() for name in names}


def lark(rng):
    rules = _rules(rng, lambda: rng.choice([f"/{regex(rng)}/", f"/{regex(rng)}/", "j", "lazy"]))
    lines = ["start: r0", *(f"{name}: {body}" for name, body in rules.items()), "j: %json {}"]
    lines.append("lazy" + rng.choice(["[lazy]", "[max_tokens=3]", '[stop="b"]', "", "", ""]) + ": /[a-z]*t/")
    return "\n".join([*lines, rng.choice(['%ignore " "', ""])])


def gbnf(rng):
    rules = _rules(rng, lambda: rng.choice(["[a-c]", "[^a]", ".", "[0-9]"]))
    return "\n".join(["root ::= r0", *(f"{name} ::= {body}" for name, body in rules.items())])


def damaged(rng, text):
    at = rng.randrange(len(text) + 1)
    return text[:at] + rng.choice(_NOISE) * rng.choice([1, 1, 2, 3000]) + text[at + rng.randint(0, 2) :]


def structured_outputs(rng):
    if rng.random() < 0.5:
        return {"json": schema(rng)}
    kind, make = rng.choice([("regex", regex), ("grammar", lark), ("grammar", lark), ("grammar", gbnf)])
    return {kind: damaged(rng, make(rng)) if rng.random() < 0.25 else make(rng)}
