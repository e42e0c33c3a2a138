"""Model-written requests that a narrow grammar gets wrong: many optional parameters, and other scripts."""

from __future__ import annotations

from typing import Any

from apollia_core.bench.workloads.bfcl import Case
from apollia_core.types import JsonSchema

_KINDS = {
    "string": "city district heating",
    "integer": "min_price max_price bedrooms bathrooms min_area floor built_after",
    "boolean": "garden balcony parking lift furnished pets_allowed",
}
HOME: JsonSchema = {
    "type": "object",
    "properties": {name: {"type": kind} for kind, names in _KINDS.items() for name in names.split()},
}
_SEARCH = {
    "name": "search_homes",
    "description": "Find homes. Give only what the user asks for.",
    "parameters": HOME,
}
_TEXT = {"type": "string"}
_SEND = {
    "name": "send_message",
    "description": "Send a message, word for word.",
    "parameters": {"type": "object", "properties": {"to": _TEXT, "text": _TEXT}, "required": ["to", "text"]},
}

# Most name things in another order than the schema does.
HOMES: list[tuple[str, dict[str, Any]]] = [
    (
        "Find a home with a garden and 3 bedrooms in Besançon.",
        {"garden": True, "bedrooms": 3, "city": "Besançon"},
    ),
    (
        "Find a furnished flat for at most 900 in Zürich.",
        {"furnished": True, "max_price": 900, "city": "Zürich"},
    ),
    (
        "Pets must be allowed, and I need parking. Search in Leeds.",
        {"pets_allowed": True, "parking": True, "city": "Leeds"},
    ),
    ("Search for homes built after 2010 with 2 bathrooms.", {"built_after": 2010, "bathrooms": 2}),
    ("Find homes for at most 1500 and at least 700.", {"max_price": 1500, "min_price": 700}),
    (
        "I want a lift, a balcony and floor 4, in Kraków.",
        {"lift": True, "balcony": True, "floor": 4, "city": "Kraków"},
    ),
    (
        "Найди квартиру с балконом и 2 спальнями в городе Казань.",
        {"balcony": True, "bedrooms": 2, "city": "Казань"},
    ),
    ("找一套带花园的房子, 4 间卧室, 城市是杭州。", {"garden": True, "bedrooms": 4, "city": "杭州"}),
    ("Search the district Gràcia of the city Barcelona.", {"district": "Gràcia", "city": "Barcelona"}),
    (
        "Homes with an area of at least 80, gas heating and 1 bedroom.",
        {"min_area": 80, "heating": "gas", "bedrooms": 1},
    ),
    (
        "Cherche un logement avec parking à Nîmes, 1200 au plus.",
        {"parking": True, "city": "Nîmes", "max_price": 1200},
    ),
    ("Find an unfurnished home with a lift in Malmö.", {"furnished": False, "lift": True, "city": "Malmö"}),
]
_MESSAGES = [
    ("Zoé", "Le café est prêt"),
    ("Jürgen", "Schöne Grüße aus Köln"),
    ("Íñigo", "Mañana a las diez"),
    ("Łucja", "Dziękuję bardzo"),
    ("Ольга", "Встреча в среду"),
    ("Дмитро", "Дякую за допомогу"),
    ("王丽", "明天下午三点开会"),
    ("田中", "ありがとうございます"),
    ("민수", "내일 만나요"),
    ("Νίκος", "Καλημέρα"),
    ("Ana", "Well done 🎉"),
    ("Sam", "The file is C:\\temp\\new"),
]


def cases() -> list[Case]:
    def case(id: str, request: str, tool: dict[str, Any], arguments: dict[str, Any]) -> Case:
        answer = {tool["name"]: {name: [value] for name, value in arguments.items()}}
        return Case(id, "simple_python", [{"role": "user", "content": request}], [tool], [answer])

    return [
        made
        for number, ((request, filters), (to, text)) in enumerate(zip(HOMES, _MESSAGES, strict=True))
        for made in (
            case(f"optional_{number}", request, _SEARCH, filters),
            case(f"script_{number}", f"Send {to} this message: {text}", _SEND, {"to": to, "text": text}),
        )
    ]
