"""What a run is made of. It is kept with the history, as settings.json."""

from dataclasses import dataclass

STREAM = "BANK"
OFFICE = ("mails", "saga", "timer", "erasure", "tabs", "tenants", "unique")
_UNRELEASED = ("tabs", "tenants", "unique")
"""The release has no removal, tenants or unique values, and its projections stop at any gap."""
SECRET = b"the secret of the unique names"


@dataclass(frozen=True, kw_only=True)
class Settings:
    seed: int
    """It fixes each task's choices and the order of the faults, but not their timing."""
    replicas: int = 3
    clients: int = 3
    writers: int = 6
    """Concurrent writing tasks in each client."""
    contention: float = 1.0
    """The share of writes that go to ids which all tasks use. The rest go to a task's own."""
    width: int = 16
    """How many such ids are in use at a time: the fewer, the more conflicts."""
    heat: float = 0.25
    """The share of writes that begin on the one hot id, where they form chains."""
    released: int = 0
    """How many clients run the latest release, and not today's code."""
    timeout: float = 2.0
    cancel_rate: float = 0.1
    writes: tuple[str, ...] = ()
    """The kinds of write, if not all."""
    projection: bool = True
    office: tuple[str, ...] = OFFICE
    """The parts of the back office that run. With "tabs" come removals and purges."""
    plant: str | None = None

    def __post_init__(self) -> None:
        if self.released:
            office = tuple(part for part in self.office if part not in _UNRELEASED)
            object.__setattr__(self, "office", office)
