from datetime import UTC, datetime
from functools import partial

import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st

from examples.orders.domain import customer, order, stock
from examples.orders.domain.customer import PointsAwarded
from examples.orders.domain.order import Addressed, Cancelled, Expired, Line, Paid, Placed, Shipped
from examples.orders.domain.refusals import NoSuchOrder, OutOfStock, WrongStatus
from examples.orders.domain.stock import Released, Reserved, Restocked
from natsoc.testing import given

given_order = partial(given, initial=order.Order, evolve=order.evolve)
given_stock = partial(given, initial=stock.Stock, evolve=stock.evolve)

LINES = (Line("lamp", "berlin", 3), Line("lamp", "lyon", 2))
PAY_BY = datetime(2040, 1, 1, tzinfo=UTC)
PLACED = Placed(customer="c1", lines=LINES, pay_by=PAY_BY)
PAID = Paid(reference="r1")
SHIPPED = Shipped(tracking="t1")

place = partial(order.place, customer="c1", lines=LINES, pay_by=PAY_BY, address=None)
pay = partial(order.pay, reference="r1")
ship = partial(order.ship, tracking="t1")


def reserve(quantity):
    return partial(stock.reserve, order_id="o1", sku="lamp", quantity=quantity)


def reserved(warehouse, quantity):
    return Reserved(order_id="o1", warehouse=warehouse, quantity=quantity)


def restocked(**held):
    return [Restocked(warehouse=name, quantity=quantity) for name, quantity in held.items()]


def test_an_order_is_placed_paid_and_shipped():
    given_order().when(place).then(PLACED)
    given_order(PLACED).when(pay).then(PAID)
    shipped = given_order(PLACED, PAID).when(ship).then(SHIPPED)
    assert shipped == order.Order("shipped", "c1", LINES, PAY_BY)


def test_an_order_may_have_an_address_which_its_repr_hides():
    addressed = Addressed(customer="c1", address="Elm")
    placed = given_order().when(partial(place, address="Elm")).then(PLACED, addressed)
    assert placed.address == "Elm" and "Elm" not in repr(placed)


def test_only_an_unpaid_order_has_a_deadline():
    assert order.expires_at(given_order().when(place).then(PLACED)) == PAY_BY
    assert order.expires_at(given_order(PLACED).when(pay).then(PAID)) is None
    assert order.expires_at(given_order(PLACED).when(order.expire).then(Expired())) is None


def test_an_unpaid_order_can_be_cancelled():
    assert given_order(PLACED).when(order.cancel).then(Cancelled()).status == "cancelled"


@pytest.mark.parametrize("command", [pay, ship, order.cancel])
def test_an_order_that_was_never_placed_takes_no_command(command):
    given_order().when(command).then_raises(NoSuchOrder)


@pytest.mark.parametrize(
    ("history", "commands"),
    [
        ([PLACED], [place, ship]),
        ([PLACED, PAID], [place, pay, order.cancel, order.expire]),
        ([PLACED, PAID, SHIPPED], [place, pay, ship, order.cancel]),
        ([PLACED, Cancelled()], [place, pay, ship, order.cancel, order.expire]),
        ([PLACED, Expired()], [place, pay, ship, order.cancel, order.expire]),
    ],
    ids=["placed", "paid", "shipped", "cancelled", "expired"],
)
def test_every_other_step_is_refused(history, commands):
    for command in commands:
        given_order(*history).when(command).then_raises(WrongStatus)


def test_deliveries_add_up():
    restock = partial(stock.restock, warehouse="lyon", quantity=2)
    after = given_stock(*restocked(lyon=1)).when(restock).then(*restocked(lyon=2))
    assert after.available == {"lyon": 3}


def test_an_order_is_not_split_if_one_warehouse_has_enough():
    given_stock(*restocked(berlin=2, lyon=5)).when(reserve(4)).then(reserved("lyon", 4))


def test_an_order_is_split_from_the_fullest_warehouse_down():
    given_stock(*restocked(berlin=2, lyon=5, madrid=1)).when(reserve(6)).then(
        reserved("lyon", 5), reserved("berlin", 1)
    )


def test_reserved_stock_is_not_sold_again():
    given_stock(*restocked(lyon=5), reserved("lyon", 4)).when(reserve(2)).then_raises(
        OutOfStock, match="lamp: 2 wanted, 1 available"
    )


def test_released_stock_is_available_again():
    release = partial(stock.release, order_id="o1", warehouse="lyon", quantity=4)
    released = Released(order_id="o1", warehouse="lyon", quantity=4)
    after = given_stock(*restocked(lyon=5), reserved("lyon", 4)).when(release).then(released)
    assert after.available == {"lyon": 5}


@for_all(st.dictionaries(st.sampled_from("abcd"), st.integers(0, 9)), st.integers(1, 30))
def test_a_reservation_is_whole_and_overdraws_no_warehouse(held, wanted):
    if wanted > sum(held.values()):
        given_stock(*restocked(**held)).when(reserve(wanted)).then_raises(OutOfStock)
    else:
        events = reserve(wanted)(stock.Stock(held))
        assert sum(event.quantity for event in events) == wanted
        assert all(0 < event.quantity <= held[event.warehouse] for event in events)


def test_each_item_earns_a_point():
    earlier = PointsAwarded(order_id="o0", points=1)
    after = (
        given(earlier, initial=customer.Customer, evolve=customer.evolve)
        .when(partial(customer.award_points, order_id="o1", lines=LINES))
        .then(PointsAwarded(order_id="o1", points=5))
    )
    assert after.points == 6
