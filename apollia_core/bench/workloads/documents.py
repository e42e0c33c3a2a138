"""Messy invoices and letters, with what should be extracted from each. All are model-written."""

from __future__ import annotations

import datetime
import tomllib
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal

from pydantic import BaseModel, Field

INSTRUCTION = "Extract the details of the document."


class Line(BaseModel):
    item: str
    quantity: int


class Invoice(BaseModel):
    seller: str
    number: str = Field(description="The invoice's number.")
    issued: datetime.date
    due: datetime.date | None = None
    currency: Literal["EUR", "USD", "GBP", "CHF"]
    total: float
    lines: list[Line]


class Letter(BaseModel):
    sender: str = Field(description="The writer's full name.")
    city: str
    written: datetime.date
    deadline: datetime.date | None = None
    reference: str | None = Field(default=None, description="An order, case or account number.")
    purpose: Literal["complaint", "cancellation", "application", "thanks"]


@dataclass(frozen=True, slots=True)
class Document:
    id: str
    text: str
    schema: type[BaseModel]
    fields: dict[str, Any]  # One that is absent should be None. An invoice's lines are judged by quantity.

    def right_fields(self, value: dict[str, Any]) -> int:
        """`value` is the reply as JSON data."""
        expected = self.fields | {"lines": self.fields.get("quantities")}
        given = value | {"lines": [line["quantity"] for line in value.get("lines", ())]}
        return sum(
            _folded(given.get(name)) == _folded(expected.get(name)) for name in self.schema.model_fields
        )

    def foreign_dates(self, value: dict[str, Any]) -> list[str]:
        """The reply's dates that the document does not hold, even with day and month swapped."""
        dates = [date for date in self.fields.values() if isinstance(date, datetime.date)]
        held = {f"{date:{form}}" for date in dates for form in ("%Y-%m-%d", "%Y-%d-%m")}
        given = [value.get(name) for name in ("issued", "due", "written", "deadline")]
        return [date for date in given if date and date not in held]


def _folded(value: Any) -> Any:
    return str(value).casefold() if isinstance(value, str | datetime.date) else value


def documents(*, tuning: bool = False) -> list[Document]:
    """Invoices and letters in turn, so that the first few are a fair sample."""
    data = tomllib.loads(files(__package__).joinpath("documents.toml").read_text(encoding="utf-8"))
    schemas: list[type[BaseModel]] = [Invoice, Letter]
    return [
        Document(f"{schema.__name__.lower()}_{number}", row["text"], schema, row["fields"])
        for number, pair in enumerate(zip(data["invoices"], data["letters"], strict=True))
        for schema, row in zip(schemas, pair, strict=True)
        if row.get("tuning", False) == tuning
    ]
