"""Use a NATS JetStream stream as the source of truth of an async Python service."""

import typing as _typing

if _typing.TYPE_CHECKING:
    from natsoc._public import *  # noqa: F403
else:
    # pytest imports this package at every start, for its plugin, so the names load on first use.
    def __getattr__(name: str) -> object:
        import importlib

        if name == "__all__" or not name.startswith("_"):
            public = importlib.import_module("natsoc._public")
            if name == "__all__" or name in public.__all__:
                return globals().setdefault(name, getattr(public, name))
        raise AttributeError(f"module 'natsoc' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
