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
