"""Writing and loading the applications in `digest_cases`.

Run with a folder, it prints the digests of them all, and of the order service, as JSON.
"""

import json
import re
import sys
from importlib import import_module
from itertools import count
from pathlib import Path
from textwrap import dedent
from typing import get_args

from examples.orders.domain import customer, order, stock
from natsoc._domain.digest.code import digest_code
from tests.domain.digest_cases import CHANGES, PRELUDE, RICH

OLD = r"\1"
NEW = r"\2"
_numbers = count()


def write(folder, source, version=OLD):
    text = re.sub(r"<<(.*?)\|(.*?)>>", version, dedent(source), flags=re.DOTALL)
    app, *others = re.split(r"# file: (\S+)\n", text)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "app.py").write_text(PRELUDE + app)
    for name, module in zip(others[::2], others[1::2], strict=True):
        (folder / name).write_text(module)


def load(folder, source, version=OLD):
    """Import the application as a package with a new name, in a `folder` on `sys.path`."""
    package = folder / f"digested_{next(_numbers)}"
    write(package, source, version)
    (package / "__init__.py").touch()
    sys.path_importer_cache.pop(str(folder), None)
    return import_module(f"{package.name}.app")


def digest_of(app):
    events = {app.Paid.__event_name__: app.Paid} | dict.fromkeys(app.ignore)
    return digest_code([app.initial, app.evolve], events, app.State)


def fold(app):
    state = app.initial()
    for cents in (100, 200):
        state = app.evolve(state, app.Paid.model_validate({"cents": cents}))
    return state


def digests_of_the_order_service():
    aggregates = {
        "order": (order.Order, order.evolve, get_args(order.OrderEvent)),
        "stock": (stock.Stock, stock.evolve, get_args(stock.StockEvent)),
        "customer": (customer.Customer, customer.evolve, [customer.PointsAwarded]),
    }
    return {
        name: digest_code([state, evolve], {cls.__event_name__: cls for cls in events}, state)
        for name, (state, evolve, events) in aggregates.items()
    }


def all_digests(folder):
    sources = CHANGES | {"rich": RICH}
    digests = {name: digest_of(load(folder, source)) for name, source in sources.items()}
    return digests | digests_of_the_order_service()


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    print(json.dumps(all_digests(Path(sys.argv[1]))))
