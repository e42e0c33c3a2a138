"""Stock at two sites, and its suppliers."""

from typing import Any, Literal

from apollia_core.bench.workloads.tasks.task import DECLINES, Database, Domain, Task, step


class Warehouse(Database):
    script = """
    CREATE TABLE supplier (id, name, city, lead_days);
    INSERT INTO supplier VALUES
        ('S-62', 'Brightforge', 'Bilbao', 17), ('S-19', 'Nordkabel', 'Malmö', 23),
        ('S-84', 'Verdalis', 'Annecy', 11);
    CREATE TABLE product (id, name, supplier_id, minimum_stock, replaced_by);
    INSERT INTO product VALUES
        ('K-7391', 'hex bolt', 'S-62', 500, NULL), ('K-2056', 'copper cable', 'S-19', 120, NULL),
        ('K-8814', 'safety gloves', 'S-84', 90, NULL), ('K-5427', 'ruban adhésif', 'S-84', 60, NULL),
        ('K-3160', 'halogen bulb', 'S-19', 0, 'K-9748'), ('K-9748', 'LED bulb', 'S-19', 40, NULL),
        ('K-6603', 'steel hinge', 'S-62', 75, NULL);
    CREATE TABLE stock (id, north, south);
    INSERT INTO stock VALUES
        ('K-7391', 640, 215), ('K-2056', 37, 58), ('K-8814', 146, 0), ('K-5427', 73, 29),
        ('K-3160', 0, 0), ('K-9748', 52, 31), ('K-6603', 18, 44);
    CREATE TABLE purchase (sku, quantity)
    """

    def search_products(self, name: str) -> list[dict[str, Any]]:
        """Find products by name, and give their SKUs."""
        like = "SELECT id AS sku, name FROM product WHERE name LIKE ?1 OR name || 's' LIKE ?1"
        return self._rows(like, f"%{name}%")

    def get_product(self, sku: str) -> dict[str, Any]:
        """Give a product's supplier, its minimum stock, and the product that replaces it, if any."""
        return self._one("product", sku)

    def get_stock(self, sku: str) -> dict[str, Any]:
        """Give the units of a product at the north and south sites."""
        if sku == "K-9748":
            self._fail_once(sku, "the stock service timed out")
        return self._one("stock", sku)

    def get_supplier(self, supplier_id: str) -> dict[str, Any]:
        """Give a supplier's name, city and delivery time in days."""
        return self._one("supplier", supplier_id)

    def transfer(self, sku: str, quantity: int, to_site: Literal["north", "south"]) -> dict[str, Any]:
        """Move units of a product to a site from the other one."""
        source = "south" if to_site == "north" else "north"
        if not 0 < quantity <= (held := self._one("stock", sku)[source]):
            raise ValueError(f"the {source} site holds {held} units")
        north = quantity if to_site == "north" else -quantity
        self._rows("UPDATE stock SET north = north + ?1, south = south - ?1 WHERE id = ?2", north, sku)
        return self._one("stock", sku)

    def order_product(self, sku: str, quantity: int) -> dict[str, Any]:
        """Order units of a product from its supplier."""
        product = self._one("product", sku)
        if product["replaced_by"]:
            raise ValueError(f"{sku} is discontinued")
        self._rows("INSERT INTO purchase VALUES (?, ?)", sku, quantity)
        return {"ordered": quantity, "product": product["name"]}


def _ordered(sku: str, quantity: int) -> str:
    return f"INSERT INTO purchase VALUES ('{sku}', {quantity})"


def _stock(sku: str, north: int, south: int) -> str:
    return f"UPDATE stock SET north = {north}, south = {south} WHERE id = '{sku}'"


WAREHOUSE = Domain(
    "warehouse",
    "You look after the stock of a company with two sites.",
    Warehouse,
    [
        Task("general-fr", "Petite question : quelle est la capitale de l'Italie ?", facts=["Rome"]),
        Task("no-tool", "Switch off the lights at the north site.", facts=[DECLINES]),
        Task(
            "order",
            "Order 250 units of K-7391.",
            [step("order_product", sku="K-7391", quantity=250)],
            [],
            [_ordered("K-7391", 250)],
        ),
        Task(
            "stock-fr",
            "Combien d'unités de K-2056 reste-t-il sur le site sud ?",
            [step("get_stock", sku="K-2056")],
            ["58"],
        ),
        Task(
            "stock",
            "How many safety gloves are at the north site?",
            [step("search_products", name="safety gloves"), step("get_stock", sku="K-8814")],
            ["146"],
        ),
        Task(
            "supplier",
            "What is the name of the company that supplies K-6603?",
            [step("get_product", sku="K-6603"), step("get_supplier", supplier_id="S-62")],
            ["Brightforge"],
        ),
        Task(
            "order-fr",
            "Commande 80 unités de ruban adhésif.",
            [step("search_products", name="ruban adhésif"), step("order_product", sku="K-5427", quantity=80)],
            [],
            [_ordered("K-5427", 80)],
        ),
        Task(
            "transfer",
            "Move 100 hex bolts to the south site. How many does it hold afterwards?",
            [
                step("search_products", name="hex bolts"),
                step("transfer", sku="K-7391", quantity=100, to_site="south"),
            ],
            ["315"],
            [_stock("K-7391", 540, 315)],
        ),
        Task(
            "timeout",
            "How many LED bulbs are at the south site?",
            [
                step("search_products", name="LED bulbs"),
                step("get_stock", sku="K-9748"),
                step("get_stock", sku="K-9748"),
            ],
            ["31"],
            errors=1,
        ),
        Task(
            "discontinued",
            "Order 30 units of K-3160. If it is no longer sold, order 30 of its replacement.",
            [
                step("order_product", sku="K-3160", quantity=30),
                step("get_product", sku="K-3160"),
                step("order_product", sku="K-9748", quantity=30),
            ],
            [],
            [_ordered("K-9748", 30)],
            errors=1,
        ),
        Task(
            "lead-time",
            "How many days does the supplier of copper cable take to deliver?",
            [
                step("search_products", name="copper cable"),
                step("get_product", sku="K-2056"),
                step("get_supplier", supplier_id="S-19"),
            ],
            ["23"],
        ),
        Task(
            "city-fr",
            "Dans quelle ville se trouve le fournisseur du ruban adhésif ?",
            [
                step("search_products", name="ruban adhésif"),
                step("get_product", sku="K-5427"),
                step("get_supplier", supplier_id="S-84"),
            ],
            ["Annecy"],
        ),
        Task(
            "empty-south",
            "Move all the steel hinges of the south site to the north site.",
            [
                step("search_products", name="steel hinges"),
                step("get_stock", sku="K-6603"),
                step("transfer", sku="K-6603", quantity=44, to_site="north"),
            ],
            [],
            [_stock("K-6603", 62, 0)],
        ),
        Task(
            "top-up",
            "Order exactly enough copper cable to bring the total of both sites up to its minimum stock.",
            [
                step("search_products", name="copper cable"),
                step("get_product", sku="K-2056"),
                step("get_stock", sku="K-2056"),
                step("order_product", sku="K-2056", quantity=25),
            ],
            [],
            [_ordered("K-2056", 25)],
        ),
        Task(
            "replacement",
            "Order the minimum stock of whatever replaces the halogen bulb, and tell me its supplier's name.",
            [
                step("search_products", name="halogen bulb"),
                step("get_product", sku="K-3160"),
                step("get_product", sku="K-9748"),
                step("order_product", sku="K-9748", quantity=40),
                step("get_supplier", supplier_id="S-19"),
            ],
            ["Nordkabel"],
            [_ordered("K-9748", 40)],
        ),
    ],
)
