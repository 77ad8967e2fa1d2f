"""Requests and replies over a nats-py client, with an end to every wait.

A request is an `Exchange`. It goes through these steps:

- It gets a reply subject of its own, under the connection's inbox, and is then *open*.
- A read waits until the `Budget` has room for its reply.
- It joins the outbox. Short exchanges are written to the socket at once if nothing is in their way.
  The sending task writes the rest.
- It is finished by its last reply, or by the ticker, which gives up on it after a silence, a
  reconnect or its deadline. One that met silence stays *overdue* until its deadline, so that a late
  reply still counts.

All sending is in order, and only the sending task ever waits to send. So the messages of a batch
are never interleaved with another's, nothing is handed to a disconnected client (which would send
it at some later time), and no caller awaits `publish`, which can block without limit and swallow a
cancellation.
"""

import asyncio
import logging
import math
import os
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextvars import Context
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from nats.aio.client import Client

from natsoc._errors import InvalidInput, Unavailable
from natsoc._tasks import clean_up, run_with_timeout, wake
from natsoc._time import Deadline
from natsoc._wire import tap
from natsoc._wire.budget import Budget
from natsoc._wire.denials import Denials, Denied
from natsoc._wire.exchange import Exchange, Survey, Wait
from natsoc._wire.pace import Pace

T = TypeVar("T")

TICK = 0.02
_IDLE_TICK = 0.5
"""The tick while the server holds every open request on purpose, as it does an idle pull."""
_FRAMES_PER_FLUSH = 128
_EXCHANGES_PER_WRITE = 16
_BYTES_PER_WRITE = 2**16
_logger = logging.getLogger("natsoc")
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


# Counting forks spares every call a `getpid`.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


class Connection:
    """natsoc's share of one client: an inbox, a sending task, and a timer for lost replies."""

    def __init__(self, client: Client, timeout: float, budget: Budget) -> None:
        self.client = client
        self.stats = client.stats
        self.timeout = timeout
        self.pace = Pace(timeout)
        self.least_silence = min(1.0, timeout / 4)
        self.consumers: dict[bytes, tap.Sink] = {}
        """Where the deliveries of each JetStream consumer go, by its name."""
        self.watched: dict[bytes, Exchange] = {}
        """Exchanges whose second reply, if one comes, marks them as `repeated`."""
        self._loop = asyncio.get_running_loop()
        self._forks = _forks
        self._outlet = tap.Outlet(client)
        self._inbox = client.new_inbox()
        self._budget = budget
        self._open: dict[bytes, Exchange] = {}
        self._overdue: dict[bytes, Exchange] = {}
        """Exchanges that were given up on, though a reply may yet come."""
        self._outbox: deque[Exchange] = deque()
        self._submitted = 0
        self._sent = 0
        self._answered = 0
        """The `sent` number of the exchange that was answered last in this tick, or 0."""
        self._reconnects = client.stats["reconnects"]
        self._ticker: asyncio.TimerHandle | None = None
        self._tick_seconds = TICK
        self._idle: asyncio.Future[None] | None = None
        """The sending task waits on this while it has nothing to do."""
        self._is_sending = False
        self._at_close: set[Callable[[], Awaitable[None]]] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._denials = Denials(client.last_error, memory=timeout)
        self._closed = False

    @property
    def closed(self) -> bool:
        """Whether no reply can ever come again."""
        return self._closed or self.client.is_closed

    @property
    def max_silence(self) -> float:
        """How long to wait before a resend. On a slow server, resends would only add load."""
        patient = 2 * self.pace.slowest
        if patient <= self.least_silence:
            return self.least_silence
        return max(self.least_silence, min(patient, self.timeout / 2))

    def deadline(self) -> Deadline:
        """The deadline of a call that begins now.

        Refuses a call from another process or event loop, which no reply or timer would wake.
        """
        if _forks != self._forks:
            raise InvalidInput("this log was connected before a fork; connect one in each process")
        if asyncio.get_running_loop() is not self._loop:
            raise InvalidInput(
                "this log was connected in another event loop; connect one in each loop, or hand "
                "the call to its loop with asyncio.run_coroutine_threadsafe"
            )
        return Deadline.after(self.timeout)

    async def open(self) -> None:
        await self.subscribe(f"{self._inbox}.*", self._receive)
        self.start_task(self._send_all(), "natsoc sender")

    async def close(self) -> None:
        self._closed = True
        for exchange in list(self._open.values()):
            self.finish(exchange)
        self._overdue.clear()
        if self._ticker:
            self._ticker.cancel()
        for task in self._tasks:
            task.cancel()
        await clean_up(self._release())

    def on_close(self, finish: Callable[[], Awaitable[None]]) -> None:
        """Have `close` await `finish`, for a short time."""
        self._at_close.add(finish)

    def start_task(
        self, work: Coroutine[Any, Any, T], name: str, context: Context | None = None
    ) -> "asyncio.Task[T]":
        """Run `work` until `close` at the latest, and by default in no caller's context."""
        task = self._loop.create_task(work, name=name, context=context or Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _release(self) -> None:
        stops = [stop() for stop in self._at_close]
        await asyncio.gather(*stops, *self._tasks, return_exceptions=True)

    async def subscribe(self, subject: str, sink: tap.Sink) -> Callable[[], Awaitable[None]]:
        """Listen until the returned function is called, or the connection is closed."""

        async def start() -> Callable[[], Awaitable[None]]:
            stop = await tap.subscribe(self.client, subject, sink)
            self._at_close.add(stop)
            return stop

        async def unsubscribe() -> None:
            self._at_close.discard(stop)
            await stop()

        try:
            stop = await run_with_timeout(start(), self.timeout)
        except Exception as error:
            raise Unavailable(
                f"cannot subscribe to {subject}: {error!r}; is the NATS client connected?"
            ) from error
        return unsubscribe

    def submit(self, exchange: Exchange) -> "asyncio.Future[None]":
        """Send as soon as the connection allows. Cancelling the result before that withdraws it."""
        if self._register(exchange):
            if exchange.cost or exchange.unknown_cost:
                admit = partial(self._admit, exchange)
                self._budget.spend(exchange.cost, exchange.unknown_cost, admit)
            else:
                self._post(exchange)
        return exchange.done

    def send(self, exchanges: Iterable[Exchange]) -> None:
        """Like `submit`, but in one write to the socket, now. Their replies must be small."""
        self._outbox.extend(filter(self._register, exchanges))
        self._send_now()
        if self._outbox:
            wake(self._idle)

    def _register(self, exchange: Exchange) -> bool:
        """Open an exchange. If the connection is closed, end it instead and return `False`."""
        exchange.done = asyncio.Future(loop=self._loop)
        exchange.request = exchange.frames[-1]
        if self._closed or self.client.is_closed:
            wake(exchange.done)
            if exchange.on_end:
                self._loop.call_soon(exchange.on_end, exchange)
            return False
        self._submitted += 1
        exchange.reply_subject = f"{self._inbox}.{self._submitted}".encode()
        self._open[exchange.reply_subject] = exchange
        if self._ticker is None or self._tick_seconds != TICK:
            self._tick_after(TICK)
        return True

    def _tick_after(self, seconds: float) -> None:
        if self._ticker:
            self._ticker.cancel()
        self._tick_seconds = seconds
        self._ticker = self._loop.call_later(seconds, self._tick)

    async def drained(self) -> None:
        """Let what was submitted reach the socket, as far as a few turns of the loop allow."""
        for _ in range(16):
            await asyncio.sleep(0)
            if self._idle and not self._idle.done():
                break
        await asyncio.sleep(0)  # nats-py writes from a task of its own.

    def notify(self, subject: str, data: bytes) -> None:
        """Send a message that wants no reply and may be lost."""
        self.send([Exchange([(subject, data, "")], monotonic() + self.max_silence, max_silence=0)])

    async def ask_everyone(self, subject: str, seconds: float) -> list[bytes]:
        """Every reply to an empty request that comes within `seconds`."""
        survey = Survey([(subject, b"", "")], monotonic() + seconds, seconds)
        await self.submit(survey)
        self.check_permitted(subject)
        return [data for data, _ in survey.replies]

    async def ask_anyone(self, subject: str, data: bytes, seconds: float) -> bytes:
        """The first reply that comes within `seconds`; empty if there is none."""
        request = Wait([(subject, data, "")], monotonic() + seconds, seconds)
        await self.submit(request)
        if not request.replies:
            self.check_permitted(subject)
        return request.replies[0][0] if request.replies else b""

    def finish(self, exchange: Exchange) -> None:
        """End an exchange, with whatever replies it has, and wake its caller."""
        was_open = self._open.pop(exchange.reply_subject, None)
        exchange.frames = ()
        wake(exchange.done)
        if paid := exchange.paid:
            exchange.paid = 0
            if exchange.unknown_cost and exchange.replies:
                self._budget.note_size(len(exchange.replies[-1][0]))
            self._budget.refund(paid)
        if was_open and exchange.on_end:
            exchange.on_end(exchange)

    def explain_silence(self, subjects: Iterable[str]) -> str:
        """What is known about why messages to `subjects` got no answer, to end a sentence with."""
        words = tap.last_words(self.client)
        reason = f" ({words})" if words else ""
        if self.closed:
            return f"; the connection is closed{reason}"
        if not self.client.is_connected:
            return f"; the client is not connected to a server{reason}"
        if denial := self._denials.explain([*subjects, f"{self._inbox}.*"]):
            return denial
        return f"; the server has reported: {words}" if words else ""

    def is_denied(self, subjects: Iterable[str]) -> bool:
        self._denials.note(self.client.last_error)
        return bool(self._denials.explain(subjects))

    def check_permitted(self, subject: str) -> None:
        """For a read that met silence: raise at once if the server has denied its subject."""
        if denial := self._denials.explain([subject, f"{self._inbox}.*"]):
            raise Denied(f"{subject} got no answer{denial}")

    def _admit(self, exchange: Exchange, cost: int) -> bool:
        """Post a read for which the budget has room, unless it was withdrawn while it waited."""
        if exchange.done.done():
            self._open.pop(exchange.reply_subject, None)
            return False
        exchange.paid = cost
        self._post(exchange)
        return True

    def _receive(self, subject: bytes, reply_to: bytes, data: bytes, block: bytes | None) -> None:
        """Every message to the inbox comes here, from `tap.subscribe`."""
        if reply_to:  # Only a consumer's delivery has one.
            # $JS.ACK.<stream>.<consumer>..., or with domain and account before the stream.
            tokens = reply_to.split(b".")
            if len(tokens) < 9:
                return
            name = tokens[5] if len(tokens) > 9 else tokens[3]
            if sink := self.consumers.get(name):
                sink(subject, reply_to, data, block)
        elif exchange := self._open.get(subject):
            if exchange.take(data, block):
                self._answered = exchange.sent
                if exchange.is_prompt:
                    # A load counts as one call under way, however many events it fetches.
                    count = 1 if exchange.cost else len(exchange.frames)
                    self.pace.note(exchange.sent_at, monotonic(), count)
                self.finish(exchange)
        elif exchange := self._overdue.get(subject):
            self._receive_late(exchange, data, block)
        elif exchange := self.watched.get(subject):
            exchange.repeated = True

    def _receive_late(self, exchange: Exchange, data: bytes, block: bytes | None) -> None:
        """A late reply answers the latest resend of its request, if there was one."""
        self.pace.note(exchange.sent_at, monotonic(), 1)
        latest = exchange
        while latest.resent_as:
            latest = latest.resent_as
        if latest.take(data, block):
            del self._overdue[exchange.reply_subject]
            self.finish(latest)
            if exchange.on_end:
                exchange.on_end(exchange)

    def _post(self, exchange: Exchange) -> None:
        """Put an exchange in the outbox.

        Each write to the socket is costly, so exchanges gather until the sending task runs. But the
        server must not be left idle, so a lone exchange or a full group is sent at once.
        """
        self._outbox.append(exchange)
        if len(self._open) == 1 or len(self._outbox) == _EXCHANGES_PER_WRITE:
            self._send_now()
        if self._outbox:
            wake(self._idle)

    def _send_now(self) -> bool:
        """Write the short exchanges at the head of the outbox. Returns whether any was written."""
        outbox = self._outbox
        outlet = self._outlet
        reconnects = self.stats["reconnects"]
        if self._is_sending or reconnects != self._reconnects or not outlet.is_clear:
            return False
        parts: list[bytes] = []
        now = monotonic()
        room = _BYTES_PER_WRITE
        while outbox:
            exchange = outbox[0]
            frames = exchange.frames
            count = len(frames)
            is_late = not count or exchange.done.done() or now >= exchange.expires
            is_for_old_link = exchange.reconnects not in (None, reconnects)
            if is_late or is_for_old_link or count > _FRAMES_PER_FLUSH:
                break
            reply = exchange.reply_subject.decode() if exchange.max_silence else ""
            if count > 1:
                frames = exchange.part(0, count)
            rendered = outlet.render(frames, reply if exchange.asks_each else "", reply, room)
            # The socket would not take more, and what it did not take could not be withdrawn.
            if not rendered:
                break
            outbox.popleft()
            parts.append(rendered)
            room -= len(rendered)
            self._sent += 1
            exchange.sent = self._sent
            exchange.sent_at = now
            if not reply:
                self.finish(exchange)
        if parts:
            outlet.write(b"".join(parts))
        return bool(parts)

    async def _send_all(self) -> None:
        """The sending task. It lets other tasks run after every `_FRAMES_PER_FLUSH` frames."""
        unflushed = 0
        while not self._closed:
            if not self._outbox or not self.client.is_connected:
                unflushed = 0
                self._idle = self._loop.create_future()
                await self._idle
                continue
            if self._send_now():
                continue
            exchange = self._outbox.popleft()
            unflushed += len(exchange.frames)
            try:
                self._is_sending = True
                await self._send(exchange)
            except Exception as error:
                _logger.debug("could not send: %r", error)
                self.finish(exchange)
            self._is_sending = False
            del exchange  # Else its whole batch would stay in memory while this task waits.
            if unflushed >= _FRAMES_PER_FLUSH or not self._outbox:
                await self._outlet.flush()
            if unflushed >= _FRAMES_PER_FLUSH:
                unflushed = 0
                await asyncio.sleep(0)

    async def _send(self, exchange: Exchange) -> None:
        """Send one exchange of any length. Its last frame goes only if it is still wanted then."""
        client = self.client
        outlet = self._outlet
        reply = exchange.reply_subject.decode()
        last = len(exchange.frames) - 1
        if exchange.reconnects not in (None, self.stats["reconnects"]):
            return self.finish(exchange)
        for start in range(0, last, _FRAMES_PER_FLUSH):
            if start:
                await outlet.flush()
                await asyncio.sleep(0)  # The server reads these frames while more are made.
            if exchange.done.done() or not client.is_connected:
                return self.finish(exchange)
            some = exchange.part(start, min(start + _FRAMES_PER_FLUSH, last))
            await outlet.put(some, reply if exchange.asks_each else "")
        # Staging may have waited for the socket. A batch without its last message stores nothing.
        late = exchange.done.done() or monotonic() >= exchange.expires
        if late or not client.is_connected or client.is_draining_pubs:
            return self.finish(exchange)
        if self.stats["reconnects"] != self._reconnects:
            self._give_up_on_sent()
        self._sent += 1
        exchange.sent = self._sent
        exchange.sent_at = monotonic()
        final = exchange.part(last, last + 1) if last else exchange.frames
        await outlet.put(final, reply if exchange.max_silence else "")
        if not exchange.max_silence:
            self.finish(exchange)

    def _give_up_on_sent(self) -> None:
        """End all that was sent. Its replies are lost with a link, and nats-py wakes nobody."""
        self._reconnects = self.client.stats["reconnects"]
        self._overdue.clear()
        sent = [exchange for exchange in self._open.values() if exchange.sent]
        for exchange in sent:
            if exchange.unknown_cost:  # Its reply may be why the server closed the connection.
                self._budget.note_size(math.inf)
            self.finish(exchange)

    def _tick(self) -> None:
        """End the exchanges that will get no reply. One timer for all is cheaper than one each."""
        client = self.client
        now = monotonic()
        closed = self.closed
        self._denials.note(client.last_error)
        if not client.is_connected or client.stats["reconnects"] != self._reconnects:
            self._give_up_on_sent()
        answered = self._answered
        self._answered = 0
        for exchange in list(self._open.values()):
            if exchange.sent:
                # Silence is counted in ticks, so a blocked event loop does not pass for a lost
                # reply; nor does waiting behind earlier requests that are being answered.
                replied = len(exchange.replies) > exchange.replies_at_last_tick
                moving = replied or 0 < answered < exchange.sent
                exchange.silence = 0 if moving else exchange.silence + self._tick_seconds
                exchange.replies_at_last_tick = len(exchange.replies)
            if closed or now >= exchange.expires or exchange.silence > exchange.max_silence:
                if exchange.sent and exchange.is_prompt:
                    self._overdue[exchange.reply_subject] = exchange
                self.finish(exchange)
        if self._overdue:
            self._overdue = {
                subject: exchange
                for subject, exchange in self._overdue.items()
                if now < exchange.expires
            }
        while self._outbox and not self._outbox[0].frames:
            self._outbox.popleft()
        if self._outbox:
            wake(self._idle)
        self._ticker = None
        if self._overdue and not closed:
            self._tick_after(TICK)
        elif self._open:
            is_idle = all(_can_wait(exchange, now) for exchange in self._open.values())
            self._tick_after(_IDLE_TICK if is_idle else TICK)


def _can_wait(exchange: Exchange, now: float) -> bool:
    """Whether the exchange needs no attention before the next idle tick."""
    is_held = bool(exchange.sent) and not exchange.is_prompt
    return is_held and exchange.expires > now + _IDLE_TICK
