"""Why a decision says no."""


class Refused(Exception):
    """The command is against the rules, as things stand."""


class NoSuchOrder(Refused):
    def __init__(self) -> None:
        super().__init__("there is no such order")


class WrongStatus(Refused):
    pass


class OutOfStock(Refused):
    pass


class NoAddresses(Refused):
    def __init__(self) -> None:
        super().__init__("this service keeps no addresses, since ORDERS_MASTER_KEY is not set")
