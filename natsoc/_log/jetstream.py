"""Connecting, and getting from a connection to the `Session` of a stream."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from natsoc._errors import HistoryLost
from natsoc._log.read.commits import describe_tear
from natsoc._log.session import Session
from natsoc._wire.api import Api
from natsoc._wire.dial import SEED, Target, open_connection
from natsoc._wire.fitness import Finding, Needs
from natsoc._wire.opening import open_stream
from natsoc._wire.stream import Route, Stream

__all__ = ["SEED", "Finding", "JetStream", "Needs", "connect"]


class JetStream:
    """A connection to JetStream, from which streams are opened."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self.max_payload = api.connection.client.max_payload

    async def inspect(self, name: str, *, read_only: bool = True) -> Session | None:
        """Open a stream as it is, however unfit or torn. Returns `None` if it does not exist."""
        api = self._api
        info = await api.find_stream(name, api.connection.deadline())
        if info is None:
            return None
        return Session(api, Stream(info, read_only, route=Route.of(api, info)))

    async def open(
        self, name: str, needs: Needs, replicas: int | None = None
    ) -> tuple[Session, list[Finding]]:
        """Find or create a stream that is fit for use. Also returns what puts it at risk."""
        stream, risks = await open_stream(self._api, name, needs, replicas)
        session = Session(self._api, stream)
        # A stream that has just been created on a cluster may not have heard its replicas yet.
        await session.ready(session.deadline())
        # Later writes would bury a torn commit, which is easiest to repair at the stream's end.
        if stream.last_sequence and not needs.read_only:
            torn = await session.find_torn_end()
            if torn:
                raise HistoryLost(str(describe_tear(name, torn)))
        return session, risks


@asynccontextmanager
async def connect(
    target: Target, domain: str | None, timeout: float, options: Mapping[str, Any]
) -> AsyncIterator[JetStream]:
    async with open_connection(target, timeout, options) as connection:
        yield JetStream(Api(connection, domain))
