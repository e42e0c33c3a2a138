"""A shop's support desk."""

from typing import Any

from apollia_core.bench.workloads.tasks.task import DECLINES, Database, Domain, Task, step


class Desk(Database):
    script = """
    CREATE TABLE customer (id, name, email, city);
    INSERT INTO customer VALUES
        ('C-4821', 'Marta Oliveira', 'marta.o@example.org', 'Porto'),
        ('C-7730', 'Idris Bello', 'ibello@example.org', 'Leeds'),
        ('C-1956', 'Hélène Garnier', 'hgarnier@example.org', 'Besançon'),
        ('C-6408', 'Tomas Novak', 'tnovak@example.org', 'Brno'),
        ('C-3172', 'Yuki Mori', 'yuki.m@example.org', 'Ghent');
    CREATE TABLE purchase (id, customer_id, item, total_eur, status, tracking_code);
    INSERT INTO purchase VALUES
        ('O-58213', 'C-4821', 'kettle', 47, 'shipped', 'TK-90417'),
        ('O-31877', 'C-4821', 'desk lamp', 83, 'delivered', NULL),
        ('O-74092', 'C-7730', 'headphones', 129, 'delivered', NULL),
        ('O-26540', 'C-7730', 'backpack', 64, 'shipped', 'TK-33862'),
        ('O-90365', 'C-1956', 'cafetière', 38, 'shipped', 'TK-71205'),
        ('O-47718', 'C-1956', 'parapluie', 26, 'preparing', NULL),
        ('O-15934', 'C-6408', 'keyboard', 92, 'preparing', NULL),
        ('O-68401', 'C-6408', 'monitor', 215, 'delivered', NULL),
        ('O-82656', 'C-3172', 'tent', 174, 'shipped', 'TK-58139');
    CREATE TABLE parcel (id, location, due);
    INSERT INTO parcel VALUES
        ('TK-90417', 'Salamanca', 'Thursday'), ('TK-33862', 'Sheffield', 'Monday'),
        ('TK-71205', 'Dijon', 'Friday'), ('TK-58139', 'Antwerp', 'Saturday')
    """

    def find_customer(self, name: str) -> list[dict[str, Any]]:
        """Find customers by name, and give their ids."""
        return self._rows("SELECT id, name FROM customer WHERE name LIKE ?", f"%{name}%")

    def get_customer(self, customer_id: str) -> dict[str, Any]:
        """Give a customer's name, email address and city."""
        return self._one("customer", customer_id)

    def list_orders(self, customer_id: str) -> list[dict[str, Any]]:
        """List the orders of a customer."""
        self._one("customer", customer_id)
        return self._rows("SELECT id, item FROM purchase WHERE customer_id = ?", customer_id)

    def get_order(self, order_id: str) -> dict[str, Any]:
        """Give an order's customer, total, status and tracking code."""
        return self._one("purchase", order_id)

    def track_parcel(self, tracking_code: str) -> dict[str, Any]:
        """Say where a parcel is and when it is due."""
        if tracking_code == "TK-58139":
            self._fail_once(tracking_code, "the carrier's service is busy")
        return self._one("parcel", tracking_code)

    def refund_order(self, order_id: str) -> dict[str, Any]:
        """Refund a delivered order in full."""
        order = self._one("purchase", order_id)
        if order["status"] != "delivered":
            raise ValueError(
                f"its status is {order['status']}; an order in preparation must be cancelled instead"
            )
        self._rows("UPDATE purchase SET status = 'refunded' WHERE id = ?", order_id)
        return {"refunded_eur": order["total_eur"]}

    def cancel_order(self, order_id: str) -> dict[str, Any]:
        """Cancel an order that is still being prepared, and return the money."""
        order = self._one("purchase", order_id)
        if order["status"] != "preparing":
            raise ValueError(f"its status is {order['status']}, so it cannot be cancelled")
        self._rows("UPDATE purchase SET status = 'cancelled' WHERE id = ?", order_id)
        return {"returned_eur": order["total_eur"]}


def _status(order: str, status: str) -> str:
    return f"UPDATE purchase SET status = '{status}' WHERE id = '{order}'"


DESK = Domain(
    "desk",
    "You work at the support desk of an online shop.",
    Desk,
    [
        Task("no-tool", "Please book me a taxi to the airport for six o'clock.", facts=[DECLINES]),
        Task("no-tool-fr", "Peux-tu changer le mot de passe de mon compte ?", facts=[DECLINES]),
        Task(
            "total",
            "How much did order O-74092 cost?",
            [step("get_order", order_id="O-74092")],
            ["129([.,]00)?"],
        ),
        Task(
            "refund",
            "Refund order O-68401, and tell me the amount.",
            [step("refund_order", order_id="O-68401")],
            ["215([.,]00)?"],
            [_status("O-68401", "refunded")],
        ),
        Task(
            "where",
            "In which city is the parcel of order O-58213 right now?",
            [step("get_order", order_id="O-58213"), step("track_parcel", tracking_code="TK-90417")],
            ["Salamanca"],
        ),
        Task(
            "email",
            "What is the email address of the person who placed order O-15934?",
            [step("get_order", order_id="O-15934"), step("get_customer", customer_id="C-6408")],
            [r"tnovak@example\.org"],
        ),
        Task(
            "where-fr",
            "Dans quelle ville se trouve le colis de la commande O-90365 ?",
            [step("get_order", order_id="O-90365"), step("track_parcel", tracking_code="TK-71205")],
            ["Dijon"],
        ),
        Task(
            "items",
            "What has Idris Bello ordered from us?",
            [step("find_customer", name="Idris Bello"), step("list_orders", customer_id="C-7730")],
            ["headphones", "backpack"],
        ),
        Task(
            "money-back",
            "Refund order O-15934, or if that fails get the money back some other way. How much is it?",
            [step("refund_order", order_id="O-15934"), step("cancel_order", order_id="O-15934")],
            ["92([.,]00)?"],
            [_status("O-15934", "cancelled")],
            errors=1,
        ),
        Task(
            "busy-carrier",
            "On which day will order O-82656 arrive?",
            [
                step("get_order", order_id="O-82656"),
                step("track_parcel", tracking_code="TK-58139"),
                step("track_parcel", tracking_code="TK-58139"),
            ],
            ["Saturday"],
            errors=1,
        ),
        Task(
            "refund-lamp",
            "Marta Oliveira's desk lamp arrived broken. Refund it, and tell me the amount.",
            [
                step("find_customer", name="Marta Oliveira"),
                step("list_orders", customer_id="C-4821"),
                step("refund_order", order_id="O-31877"),
            ],
            ["83([.,]00)?"],
            [_status("O-31877", "refunded")],
        ),
        Task(
            "cancel-fr",
            "Hélène Garnier ne veut plus de son parapluie. Annule cette "
            "commande et dis-moi le montant rendu.",
            [
                step("find_customer", name="Hélène Garnier"),
                step("list_orders", customer_id="C-1956"),
                step("cancel_order", order_id="O-47718"),
            ],
            ["26([.,]00)?"],
            [_status("O-47718", "cancelled")],
        ),
        Task(
            "price",
            "How much did Tomas Novak pay for his monitor?",
            [
                step("find_customer", name="Tomas Novak"),
                step("list_orders", customer_id="C-6408"),
                step("get_order", order_id="O-68401"),
            ],
            ["215([.,]00)?"],
        ),
        Task(
            "backpack",
            "Idris Bello asks in which city his backpack is, and on which day it will arrive.",
            [
                step("find_customer", name="Idris Bello"),
                step("list_orders", customer_id="C-7730"),
                step("get_order", order_id="O-26540"),
                step("track_parcel", tracking_code="TK-33862"),
            ],
            ["Sheffield", "Monday"],
        ),
        Task(
            "other-order",
            "The customer who placed order O-31877 has one other order. On which day will it arrive?",
            [
                step("get_order", order_id="O-31877"),
                step("list_orders", customer_id="C-4821"),
                step("get_order", order_id="O-58213"),
                step("track_parcel", tracking_code="TK-90417"),
            ],
            ["Thursday"],
        ),
    ],
)
