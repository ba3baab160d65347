"""Has a running server answer under 25 schemas at temperature 1, and validates each answer that finishes.

Usage: sample_schemas.py URL [ANSWERS_FOR_EACH]. It needs the `jsonschema` and `openai` packages.
"""

import json
import sys
from collections import Counter
from typing import Any

import jsonschema
import openai


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items: Any, **limits: int) -> dict[str, Any]:
    return {"type": "array", "items": items, **limits}


def text(**limits: Any) -> dict[str, Any]:
    return {"type": "string", **limits}


INTEGER, BOOLEAN, NULL, NAME = {"type": "integer"}, {"type": "boolean"}, {"type": "null"}, text(maxLength=20)
NODE = record(value=INTEGER, next={"anyOf": [{"$ref": "#/$defs/Node"}, NULL]})
SCHEMAS: dict[str, Any] = {
    "a person": record(name=text(), age={"type": "integer", "minimum": 0, "maximum": 120}),
    "any small object": {"type": "object"},
    "a colour": {"enum": ["red", "grün", "青", None, 3]},
    "whether the sky is blue": BOOLEAN,
    "a price": {"type": "number", "exclusiveMinimum": 0.5, "maximum": 99.25},
    "a multiple of seven": {"type": "integer", "multipleOf": 7, "minimum": -100, "maximum": 1000},
    "three fruits": array(NAME, minItems=3, maxItems=3),
    "a point": {"type": "array", "prefixItems": [{"type": "number"}, NAME], "items": False, "minItems": 2},
    "a birthday": record(day=text(format="date")),
    "a meeting": record(start=text(format="date-time"), length=text(format="duration")),
    "an id": record(id=text(format="uuid")),
    "a host": record(address=text(format="ipv4"), up=BOOLEAN),
    "a post code": record(code=text(pattern="^[A-Z]{2}[0-9] [0-9]{3}$")),
    "a word": text(minLength=5, maxLength=8),
    "a linked list": {"$defs": {"Node": NODE}, "$ref": "#/$defs/Node"},
    "a pet": {"oneOf": [record(kind={"const": "cat"}, lives=INTEGER), record(kind={"const": "dog"}, name=NAME)]},
    "a setting": record(value={"type": ["string", "integer", "null"], "maxLength": 10}),
    "some options": record(loud=BOOLEAN, size=INTEGER, label=NAME) | {"required": ["size"]},
    "scores by name": {"type": "object", "additionalProperties": INTEGER, "minProperties": 1, "maxProperties": 3},
    "headers": {"type": "object", "patternProperties": {"^x-[a-z]+$": NAME}, "additionalProperties": False},
    "a small number": {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    "a matrix": array(array({"enum": [0, 1]}, minItems=2, maxItems=2), minItems=2, maxItems=2),
    "an order": record(buyer=record(name=NAME), items=array(record(what=NAME, count=INTEGER), maxItems=2)),
    "odd keys": record(**{'a "b"': BOOLEAN, "é\n": {"const": {"x": [1, None]}}}),
    "a review": record(mood={"enum": ["good", "bad"]}, sure={"type": "number", "minimum": 0, "maximum": 1}),
}


def main(url: str, count: str = "20") -> int:
    client, totals = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", timeout=3600), Counter[str]()
    for seed, (what, schema) in enumerate(SCHEMAS.items()):
        answers = client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": f"Give {what}, as short JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
            temperature=1,
            max_tokens=100,
            n=int(count),
            seed=1000 * seed,
        )
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        for choice in answers.choices:
            if choice.finish_reason != "stop":
                totals["unfinished"] += 1
            elif validator.is_valid(json.loads(choice.message.content or "")):
                totals["valid"] += 1
            else:
                totals["invalid"] += 1
                print(f"{what}: {choice.message.content!r}")
    print(dict(totals))
    return 1 if totals["invalid"] or not totals["valid"] else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
