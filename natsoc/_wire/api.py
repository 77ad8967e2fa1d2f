"""The JetStream JSON API. nats-py's wrappers drop the settings that they do not know."""

from typing import Any

from pydantic_core import from_json, to_json

from natsoc._errors import Rejected, Unavailable, Unsupported
from natsoc._time import Deadline
from natsoc._wire.connection import Connection
from natsoc._wire.cures import Cures
from natsoc._wire.exchange import Exchange
from natsoc._wire.status import reply_status

Json = dict[str, Any]

NO_MESSAGE = 10037
_NOT_CREATED = 10049
NAME_IN_USE = 10058
NO_STREAM = 10059
_NO_JETSTREAM = (10039, 10076)
_TRANSIENT = (10004, 10008, 10009, 10040, 10118, 10194)


class Api:
    """Requests to the JetStream API of one domain."""

    def __init__(self, connection: Connection, domain: str | None) -> None:
        self.connection = connection
        self.domain = domain
        self.prefix = f"$JS.{domain}.API" if domain else "$JS.API"

    async def call(
        self, path: str, body: Json | None, deadline: Deadline, *, cost: int = 0
    ) -> Json:
        """Ask until there is an answer, so `path` must be safe to repeat.

        Raises `Rejected` if the answer is an error, and `Unavailable` if none comes in time.
        """
        return await self.result(self.start(path, body, deadline, cost=cost), deadline)

    def start(
        self, path: str, body: Json | None, deadline: Deadline, cost: int = 0, unknown_cost: int = 0
    ) -> Exchange:
        """Send a request now, so that several can share a round trip."""
        frame = (f"{self.prefix}.{path}", b"" if body is None else to_json(body), "")
        exchange = Exchange([frame], deadline.at, self.connection.max_silence, cost, unknown_cost)
        self.connection.submit(exchange)
        return exchange

    async def result(self, exchange: Exchange, deadline: Deadline) -> Json:
        """The answer to a request that was started. The request is sent again as in `call`."""
        connection = self.connection
        subject = exchange.request[0]
        cause = "no answer"
        was_silent = False
        async for failures in deadline.retry_loop():
            has_late_reply = was_silent and exchange.replies
            if failures and not has_late_reply:
                if connection.closed:
                    break
                exchange = self.resend(exchange, deadline)
            await exchange.done
            answer = _read(exchange)
            if isinstance(answer, dict):
                return answer
            # The last attempt is often cut short by the deadline, and so tells the least.
            cause = answer or cause
            connection.check_permitted(subject)
            was_silent = not exchange.replies
        late_answer = _read(exchange)  # It may have come during the last pause.
        if isinstance(late_answer, dict):
            return late_answer
        raise Unavailable(f"{subject} got {cause} in time{connection.explain_silence([subject])}")

    def resend(self, earlier: Exchange, deadline: Deadline) -> Exchange:
        exchange = Exchange(
            [earlier.request],
            deadline.at,
            self.connection.max_silence,
            earlier.cost,
            earlier.unknown_cost,
        )
        earlier.repeated = True
        earlier.resent_as = exchange
        self.connection.submit(exchange)
        return exchange

    async def ensure_stream(self, config: Json, deadline: Deadline) -> Json:
        """Create a stream and describe it. Of several racing creators, all adopt the winner's.

        Before each repeat this looks for the stream, because 2.12.14 and 2.14.4 can empty a stream
        that is created a second time.
        """
        name = config["name"]
        exists = False
        async for failures in deadline.retry_loop():
            if failures:
                info = await self.find_stream(name, deadline)
                if info:
                    return info
            try:
                if not exists:
                    creating = self.start(f"STREAM.CREATE.{name}", config, deadline)
                    await creating.done
                    answer = _read(creating)
                    if isinstance(answer, dict):
                        return answer
                    self.connection.check_permitted(creating.request[0])
            except Rejected as error:
                exists = error.code == NAME_IN_USE
                # Once an account's last stream is deleted, the server removes the account's folder
                # in the background, even from under a stream that is being created.
                if not exists and (error.code != _NOT_CREATED or failures >= 2):
                    raise Cures(name, self.domain).refusal(str(error), error.code) from None
        raise Unavailable(f"stream {name} was not created in time; try later")

    async def find_stream(self, name: str, deadline: Deadline) -> Json | None:
        try:
            return await self.call(f"STREAM.INFO.{name}", None, deadline)
        except Rejected as error:
            if error.code != NO_STREAM:
                raise
            return None


def _read(exchange: Exchange) -> Json | str:
    """The answer, or else words for what came instead, if asking again may help.

    The words are empty if nothing came. An error that a repeat would not cure is raised.
    """
    if not exchange.replies:
        return ""
    data, block = exchange.replies[0]
    if reply_status(block):
        return "no responders (is JetStream enabled, and the domain right?)"
    try:
        body = from_json(data, cache_strings="keys")
    except ValueError:
        body = None
    if not isinstance(body, dict) or not isinstance(body.get("error"), dict | None):
        return "an unreadable answer"
    error = body.get("error")
    if error is None or error.get("err_code") == NO_MESSAGE:
        return body
    code = error.get("err_code", 0)
    reason = error.get("description")
    if code in _TRANSIENT:
        return f"only {reason!r}"
    if code in _NO_JETSTREAM:
        raise Unsupported(f"{reason}; enable JetStream on the server and for this account")
    raise Rejected(f"the server refused {exchange.request[0]}: {reason} ({code})", code=code)
