"""The fleet's requests, each with the call that answers it. Both are model-written."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from apollia_core.bench.workloads.toolsets import OPERATIONS, SHOP, Toolset
from apollia_core.types import Message, ToolCall

_FREE_TEXT = ...  # No one wording is right.


@dataclass(frozen=True, slots=True)
class Task:
    toolset: Toolset
    request: str
    tool: str
    values: tuple[Any, ...]  # In the order of the tool's arguments; the rest keep their defaults.

    @property
    def messages(self) -> list[Message]:
        return [{"role": "system", "content": self.toolset.system}, {"role": "user", "content": self.request}]

    def is_answered_by(self, call: ToolCall) -> bool:
        [schema] = [tool.input_schema for tool in self.toolset.tools if tool.name == self.tool]
        defaults = {name: argument.get("default") for name, argument in schema["properties"].items()}
        expected = defaults | dict(zip(defaults, self.values, strict=False))
        given = defaults | call.arguments
        return call.name == self.tool and all(
            value is _FREE_TEXT or _folded(given[name]) == _folded(value) for name, value in expected.items()
        )


def _folded(value: Any) -> Any:
    return value.casefold() if isinstance(value, str) else value


# fmt: off
_SHOP: list[tuple[Any, ...]] = [
    ("The tent from order W4821 arrived with a snapped pole. Please give the customer 89.50 euros back on "
     "the card she paid with.", "refund_order", "W4821", 89.5, "EUR", "damaged"),
    ("I'm moving next week, so could order W7710 go to 14 Alder Road in Leeds instead? The postcode there is "
     "LS6 2QT.", "change_address", "W7710", "14 Alder Road", "Leeds", "LS6 2QT"),
    ("Do you have a green sleeping bag for under 120? It is a present, so show me the ones with the best "
     "reviews first.", "search_products", "sleeping bag", "green", 120, "rating"),
    ("Can someone collect the two boxes I am sending back from order W3095? I'm only at home before noon on "
     "March 12th.", "schedule_pickup", "W3095", "2026-03-12", "morning", 2),
    ("To say sorry for the wait, send nadia.k@example.com fifteen percent off any bike gear. It should last "
     "for 30 days.", "create_coupon", "nadia.k@example.com", 15, 30, "cycling"),
    ("Order W6642 turned up nine days after we promised. He accepts $25 and would rather have it as a "
     "voucher than as cash.", "refund_order", "W6642", 25, "USD", "late", True),
    ("Bonjour, merci de livrer la commande W5187 au 8 rue Pasteur, 69007 Lyon.",
     "change_address", "W5187", "8 rue Pasteur", "Lyon", "69007"),
    ("My trip starts on Friday and I need a red helmet that you can ship today. Cheapest first please, and "
     "nothing above 65.", "search_products", "helmet", "red", 65, "price", True),
    ("The boots in order W1936 don't fit. It's a single parcel, and the courier should come after dinner on "
     "the 3rd of April.", "schedule_pickup", "W1936", "2026-04-03", "evening", 1),
    ("We sent gloves where order W8205 said gaiters. The customer in Bristol paid £34.99 and wants all of "
     "it returned.", "refund_order", "W8205", 34.99, "GBP", "wrong_item"),
    ("Our photo contest has a winner! Give t.okafor@example.org 40% off anything in the shop, to be used "
     "within two weeks.", "create_coupon", "t.okafor@example.org", 40, 14, "all"),
    ("What came in most recently in the way of a blue rain jacket? My budget is 200 at the very most, and I "
     "don't mind waiting.", "search_products", "rain jacket", "blue", 200, "newest"),
    ("Oops, I typed my old flat at checkout. The right place is 220 Pine Street, Portland, 97204. This is "
     "about order W4073.", "change_address", "W4073", "220 Pine Street", "Portland", "97204"),
    ("The club is returning everything from order W9558, five cartons in all. Any time after lunch on June "
     "21 suits their office.", "schedule_pickup", "W9558", "2026-06-21", "afternoon", 5),
    ("Nothing is wrong with the stove, I just decided that I don't need it. Order W2371, and I was charged "
     "57 euros for it.", "refund_order", "W2371", 57, "EUR", "changed_mind"),
    ("The instructor at lena@example.net keeps sending students our way. Make her a 20 percent code for "
     "climbing kit, good for 90 days.", "create_coupon", "lena@example.net", 20, 90, "climbing"),
]
_OPERATIONS: list[tuple[Any, ...]] = [
    ("Traffic is climbing ahead of tonight's sale. Take checkout-api up to twelve instances in production, "
     "in the European region.", "scale_service", "checkout-api", "production", "eu-west", 12),
    ("Could you check whether mailer wrote \"connection reset\" at any point in the last half hour? I mean "
     "the one on staging.", "search_logs", "mailer", "staging", "connection reset", 30),
    ("QA has signed off on v2.14.0 of search-indexer. Ship it to production, but start with a canary so that "
     "we can watch it.", "deploy_release", "search-indexer", "v2.14.0", "production", "canary"),
    ("Every card charge has been failing for five minutes and billing is throwing errors. This is as bad as "
     "it gets, wake the payments people.", "open_incident", _FREE_TEXT, "critical", "payments", ["billing"]),
    ("jmartin has to look at orders-db for an audit, without changing anything. Two hours is enough. It was "
     "approved in SEC-4412.", "grant_access", "jmartin", "orders-db", "read", 120, "SEC-4412"),
    ("Don't apply it yet, but show me what would happen if thumbnailer went down to 3 copies on staging in "
     "us-east.", "scale_service", "thumbnailer", "staging", "us-east", 3, True),
    ("Customers say that they cannot sign in. Pull the errors that mention token expired from auth-gateway "
     "in prod, going back 45 minutes.", "search_logs", "auth-gateway", "production", "token expired", 45,
     "error"),
    ("The new build of cart is broken on staging and nobody can test. Put v1.9.3 back on every machine at "
     "the same moment.", "deploy_release", "cart", "v1.9.3", "staging", "all_at_once"),
    ("Replica lag is making reports and exports a little stale. It is a minor thing, but raise it with the "
     "database team so it's tracked.", "open_incident", _FREE_TEXT, "minor", "database",
     ["reports", "exports"]),
    ("Per OPS-907, let a.silva upload files to media-bucket for the next ninety minutes while she finishes "
     "the migration.", "grant_access", "a.silva", "media-bucket", "write", 90, "OPS-907"),
    ("Nobody in the Mumbai office is using the development copy of recommender over the holidays. Leave just "
     "one running in ap-south.", "scale_service", "recommender", "development", "ap-south", 1),
    ("Peux-tu déployer la version v5.0.1 de invoices en production, en mode rolling ?",
     "deploy_release", "invoices", "v5.0.1", "production", "rolling"),
    ("I think scheduler is running out of room on my development box. Were there any warnings about disk "
     "space during the past three hours?", "search_logs", "scheduler", "development", "disk space", 180,
     "warning"),
    ("About a third of the packets between our data centres are being dropped, and cdn is slow as a result. "
     "Page networking, major.", "open_incident", _FREE_TEXT, "major", "network", ["cdn"]),
    ("The on-call engineer, wchen, is locked out of build-cluster and needs full control for a quarter of an "
     "hour. See INC-2268.", "grant_access", "wchen", "build-cluster", "admin", 15, "INC-2268"),
    ("The queue behind video-encoder keeps growing on the American east coast. Production has 8 workers "
     "there now; please double that.", "scale_service", "video-encoder", "production", "us-east", 16),
]
# fmt: on

TASKS = [
    Task(toolset, request, tool, tuple(values))
    for pair in zip(_SHOP, _OPERATIONS, strict=True)
    for toolset, (request, tool, *values) in zip((SHOP, OPERATIONS), pair, strict=True)
]
