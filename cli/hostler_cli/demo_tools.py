"""The demo's two MCP servers: `python -m hostler_cli.demo_tools shop`, or `desk`."""

import secrets
import statistics
import sys
from datetime import UTC, date, datetime, timedelta
from typing import Literal

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

shop = MCPServer("shop")
desk = MCPServer("desk")

Product = Literal["saddle", "bridle", "horseshoe", "blanket"]
Warehouse = Literal["north", "south"]

PRICES = {"saddle": 640, "bridle": 85, "horseshoe": 6, "blanket": 48}
STOCK = {
    "north": {"saddle": 12, "bridle": 40, "horseshoe": 900, "blanket": 3},
    "south": {"saddle": 4, "bridle": 0, "horseshoe": 350, "blanket": 61},
}
ORDERS: list[tuple[str, int]] = [("saddle", 1), ("horseshoe", 40), ("blanket", 2)]
NOTES: list[str] = []


@shop.tool()
def get_stock(product: Product, warehouse: Warehouse) -> int:
    """How many units of a product are in stock in a warehouse."""
    return STOCK[warehouse][product]


@shop.tool()
def list_low_stock(below: int = 5) -> list[str]:
    """Products that are running out and should be reordered."""
    return [f"{name} ({place})" for place, held in STOCK.items() for name, n in held.items() if n < below]


@shop.tool()
def get_inventory_value() -> int:
    """The worth of the whole inventory at list prices, in euros."""
    return sum(PRICES[name] * units for held in STOCK.values() for name, units in held.items())


@shop.tool()
def get_price(product: Product) -> int:
    """The list price of a product, in euros."""
    return PRICES[product]


@shop.tool()
def place_order(product: Product, quantity: int) -> str:
    """Buy a product for a customer."""
    if quantity < 1:
        raise ToolError("quantity must be at least 1")
    ORDERS.append((product, quantity))
    return f"order {len(ORDERS)} placed"


@shop.tool()
def get_sales_total() -> int:
    """Sales totals over all orders, in euros."""
    return sum(PRICES[product] * quantity for product, quantity in ORDERS)


@shop.tool()
def quote_shipping(kilograms: float, express: bool = False) -> float:
    """The cost of delivering a parcel, in euros."""
    return round((4.5 + 0.8 * kilograms) * (2 if express else 1), 2)


@shop.resource("shop://prices", mime_type="application/json")
def prices() -> dict[str, int]:
    """The list price of every product, in euros."""
    return PRICES


@shop.prompt()
def restock(warehouse: str) -> str:
    """Plan an order for a warehouse."""
    return f"Check the stock of each product in the {warehouse} warehouse, and say what to reorder."


@desk.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@desk.tool()
def average(numbers: list[float]) -> float:
    """The arithmetic mean of a list of values."""
    return statistics.fmean(numbers)


@desk.tool()
def convert_temperature(degrees: float, to: Literal["celsius", "fahrenheit"]) -> float:
    """Convert a temperature between scales."""
    return round((degrees - 32) / 1.8 if to == "celsius" else degrees * 1.8 + 32, 2)


@desk.tool()
def current_time(utc_offset_hours: float = 0) -> str:
    """The time and date right now."""
    return (datetime.now(UTC) + timedelta(hours=utc_offset_hours)).strftime("%Y-%m-%d %H:%M")


@desk.tool()
def days_between(start: date, end: date) -> int:
    """Count the days from one calendar date to another."""
    return (end - start).days


@desk.tool()
def count_words(text: str) -> int:
    """The length of a text, in words."""
    return len(text.split())


@desk.tool()
def roll_dice(sides: int = 6) -> int:
    """Throw a die, for a random result."""
    return secrets.randbelow(sides) + 1


@desk.tool()
def save_note(text: str) -> str:
    """Remember a note for later."""
    NOTES.append(text)
    return f"note {len(NOTES)} saved"


@desk.tool()
def list_notes() -> list[str]:
    """Read back the notes saved so far."""
    return NOTES


if __name__ == "__main__":
    {"shop": shop, "desk": desk}[sys.argv[1]].run()
