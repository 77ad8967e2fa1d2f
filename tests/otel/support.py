from natsoc import Event, EventStore, Repository


class Placed(Event):
    pass


def orders_on(log):
    store = EventStore(log, "order", Placed)
    return store, Repository(store, initial=int, evolve=lambda count, _: count + 1)


def place(_):
    return [Placed()]
