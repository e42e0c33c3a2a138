"""The two agents of the fleet: a shop's support desk and an operations team's assistant."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from apollia_core.types import JsonSchema, ToolSpec


@dataclass(frozen=True, slots=True)
class Toolset:
    system: str
    tools: tuple[ToolSpec, ...]


def _tool(name: str, description: str, /, **properties: JsonSchema) -> ToolSpec:
    required = [key for key, schema in properties.items() if "default" not in schema]
    return ToolSpec(name, description, {"type": "object", "properties": properties, "required": required})


def _of(kind: str, description: str, **more: Any) -> JsonSchema:
    return {"type": kind, "description": description, **more}


def _one_of(*choices: str, **more: Any) -> JsonSchema:
    return {"type": "string", "enum": list(choices), **more}


_ORDER = _of("string", "Order number")
_SERVICE = _of("string", "Service name")
_ENVIRONMENT = _one_of("production", "staging", "development")

SHOP = Toolset(
    "You work at the support desk of an online shop that sells outdoor equipment. Act on each message from "
    "a customer or a colleague with the tool that fits best. Write dates as YYYY-MM-DD; the year is 2026. "
    "An order number is a letter followed by four digits. Take every value from the message, and never guess "
    "an amount. Store credit is only for customers who ask for it.",
    (
        _tool(
            "refund_order",
            "Give money back for all or part of an order.",
            order_id=_ORDER,
            amount=_of("number", "Amount to refund"),
            currency=_one_of("EUR", "USD", "GBP"),
            reason=_one_of("damaged", "late", "wrong_item", "changed_mind"),
            store_credit=_of("boolean", "Pay as a voucher", default=False),
        ),
        _tool(
            "change_address",
            "Send an order that has not shipped to another address.",
            order_id=_ORDER,
            street=_of("string", "Number and street"),
            city=_of("string", "Town or city"),
            postcode=_of("string", "Postal code"),
        ),
        _tool(
            "search_products",
            "Find products in the catalogue.",
            query=_of("string", "Kind of product"),
            colour=_of("string", "Colour, in English"),
            max_price=_of("number", "Highest price"),
            sort=_one_of("price", "rating", "newest"),
            in_stock=_of("boolean", "Only what can ship now", default=False),
        ),
        _tool(
            "schedule_pickup",
            "Book a courier to collect a return.",
            order_id=_ORDER,
            date=_of("string", "Day of the pickup"),
            window=_one_of("morning", "afternoon", "evening"),
            parcels=_of("integer", "Number of parcels"),
        ),
        _tool(
            "create_coupon",
            "Issue a personal discount code.",
            email=_of("string", "The customer's address"),
            percent=_of("integer", "Discount"),
            valid_days=_of("integer", "Days until it expires"),
            department=_one_of("camping", "climbing", "cycling", "all"),
        ),
    ),
)

OPERATIONS = Toolset(
    "You assist the engineers who run a company's web services. Carry out each request from the team's chat "
    "with the tool that fits best. Give durations in minutes, and keep names exactly as they were written. "
    "People often shorten production to prod. Every call is written to the audit log, so do what was asked "
    "and nothing more.",
    (
        _tool(
            "scale_service",
            "Change how many copies of a service run.",
            service=_SERVICE,
            environment=_ENVIRONMENT,
            region=_one_of("eu-west", "us-east", "ap-south"),
            replicas=_of("integer", "Number of copies"),
            dry_run=_of("boolean", "Only show the plan", default=False),
        ),
        _tool(
            "search_logs",
            "Find lines in the recent logs of a service.",
            service=_SERVICE,
            environment=_ENVIRONMENT,
            text=_of("string", "Words to look for"),
            minutes=_of("integer", "How far back to look"),
            level=_one_of("any", "warning", "error", default="any"),
        ),
        _tool(
            "deploy_release",
            "Roll a version out, or back.",
            service=_SERVICE,
            version=_of("string", "Release tag"),
            environment=_ENVIRONMENT,
            strategy=_one_of("rolling", "canary", "all_at_once"),
        ),
        _tool(
            "open_incident",
            "Declare an incident and page a team.",
            title=_of("string", "One-line summary"),
            severity=_one_of("critical", "major", "minor"),
            team=_one_of("database", "network", "payments", "platform"),
            services=_of("array", "Affected services", items={"type": "string"}),
        ),
        _tool(
            "grant_access",
            "Give a person a role for a limited time.",
            user=_of("string", "Login"),
            resource=_of("string", "Database, bucket or cluster"),
            role=_one_of("read", "write", "admin"),
            minutes=_of("integer", "How long it lasts"),
            ticket=_of("string", "Ticket that approves it"),
        ),
    ),
)
