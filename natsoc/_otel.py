"""Telemetry through the OpenTelemetry API, by its conventions for messaging."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from typing import Protocol
from urllib.parse import ParseResult

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from natsoc._exposure import Exposure, Withheld
from natsoc._format import headers
from natsoc._format.checkpoints import describe_error
from natsoc._format.commits import event_id, new_event_id
from natsoc._format.record import Frame, Record, find_header
from natsoc._format.tenants import own_id, tenant_of
from natsoc._telemetry import Backlog, Counter, Operation, Telemetry, logger

Attributes = dict[str, str | int]

# Not the global propagator: it adds baggage, which may be personal and would be stored for good.
_PROPAGATOR = TraceContextTextMapPropagator()
_NEEDLES = {name: headers.needle(name) for name in _PROPAGATOR.fields}
_MESSAGING = {
    "commit": (SpanKind.PRODUCER, "send"),
    "load": (SpanKind.CLIENT, "receive"),
    "project": (SpanKind.CONSUMER, "process"),
    "handle": (SpanKind.CONSUMER, "process"),
}
_COUNTERS: dict[Counter, tuple[str, str]] = {
    "conflicts": ("{conflict}", "Writes that failed on a guard"),
    "retries": ("{retry}", "Writes sent again, and commands decided again"),
    "unknown_outcomes": ("{write}", "Writes that ended in OutcomeUnknown"),
}
_GAUGES = {
    "lag": ("{message}", "Messages in the stream that a projection has not passed"),
    "lag_time": ("s", "The age of the oldest event that a projection has read and not finished"),
    "parked": ("{event}", "Events that a projection has parked"),
}
_PROJECTION = "messaging.consumer.group.name"
_COUNT = "messaging.batch.message_count"
_MESSAGE_ID = "messaging.message.id"
_MOST_LINKS = 128
"""By default the SDK keeps only this many links of a span, and a long history has far more."""


class Client(Protocol):
    """What a span shows of a nats-py client. Both change when it reconnects."""

    @property
    def connected_url(self) -> ParseResult | None: ...

    @property
    def client_id(self) -> int | None: ...


def for_stream(stream: str, client: Client) -> Telemetry:
    if not hasattr(metrics.Meter, "create_gauge"):  # Another library may pin an old release.
        logger.warning("opentelemetry-api is too old to trace natsoc; install natsoc[otel]")
        return Telemetry()
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return Measured(stream)
    return Traced(stream, client, provider.get_tracer("natsoc"))


class _Instruments:
    """The gauges are observable ones, so that a worker that has stopped leaves no value behind."""

    def __init__(self, provider: metrics.MeterProvider) -> None:
        meter = provider.get_meter("natsoc")
        self.counters = {
            name: meter.create_counter(f"natsoc.{name}", unit, description)
            for name, (unit, description) in _COUNTERS.items()
        }
        self.backlogs: dict[Callable[[], Backlog], Attributes] = {}
        for name, (unit, description) in _GAUGES.items():
            callbacks = [partial(self._observe, name)]
            meter.create_observable_gauge(f"natsoc.projection.{name}", callbacks, unit, description)

    def _observe(self, name: str, _: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
        for read, attributes in self.backlogs.copy().items():
            yield metrics.Observation(getattr(read(), name), attributes)


# Cached, because the API's stand-in for a provider keeps every meter that it has given.
_instruments = lru_cache(maxsize=1)(_Instruments)


class Measured(Telemetry):
    """Records metrics, but no traces. A write that goes well calls neither method."""

    has_metrics = True

    def __init__(self, stream: str) -> None:
        self._stream = stream
        self._common: Attributes = {
            "messaging.system": "nats",
            "messaging.destination.name": stream,
        }
        self._instruments = _instruments(metrics.get_meter_provider())

    def count(self, counter: Counter) -> None:
        self._instruments.counters[counter].add(1, self._common)

    def show_backlog(self, projection: str, read: Callable[[], Backlog]) -> Callable[[], None]:
        backlogs = self._instruments.backlogs
        backlogs[read] = {**self._common, _PROJECTION: projection}
        return partial(backlogs.__delitem__, read)


class Traced(Measured):
    """Records traces as well as metrics."""

    has_traces = True

    def __init__(self, stream: str, client: Client, tracer: trace.Tracer) -> None:
        super().__init__(stream)
        self._client = client
        self._tracer = tracer

    def span(
        self,
        operation: Operation,
        subject: str = "",
        aggregate_id: str | None = None,
        count: int | None = None,
    ) -> AbstractContextManager[Mapping[str, str]]:
        if operation == "project":
            # A projection outlives whatever span it was started in, so each batch begins a trace.
            return self._open(operation, {_PROJECTION: subject}, Context())
        attributes: Attributes = {"natsoc.store": subject} if subject else {}
        if aggregate_id is not None:
            attributes["natsoc.aggregate.id"] = own_id(aggregate_id)
            if tenant := tenant_of(aggregate_id):
                attributes["natsoc.tenant"] = tenant
        if count is not None and count > 1:
            attributes[_COUNT] = count
        return self._open(operation, attributes)

    def sending(self, commit: str, messages: Sequence[Frame]) -> None:
        span = trace.get_current_span()
        if len(messages) == 1:
            span.set_attribute(_MESSAGE_ID, new_event_id(commit, 1))
        for place, (_, _, lines) in enumerate(messages, 1):
            if "traceparent" in lines:
                origin = _PROPAGATOR.extract(headers.from_lines(lines))
                _link(span, origin, new_event_id(commit, place))

    def received(self, records: Iterable[Record]) -> None:
        span = trace.get_current_span()
        if span.is_recording():
            batch = list(records)
            span.set_attribute(_COUNT, len(batch))
            for record in batch[-_MOST_LINKS:]:
                _link(span, _creation_context(record), event_id(record))

    def handling(self, projection: str, record: Record) -> AbstractContextManager[object]:
        attributes: Attributes = {
            _PROJECTION: projection,
            _MESSAGE_ID: event_id(record),
            "natsoc.subject": record.subject,
            "natsoc.sequence": record.sequence,
        }
        origin = _creation_context(record)
        commit = trace.get_current_span(origin).get_span_context()
        if not commit.is_valid:
            return self._open("handle", attributes)
        batch = trace.get_current_span().get_span_context()
        return self._open("handle", attributes, origin, [Link(commit), Link(batch)])

    @contextmanager
    def _open(
        self,
        operation: str,
        attributes: Attributes,
        parent: Context | None = None,
        links: Sequence[Link] = (),
    ) -> Iterator[Mapping[str, str]]:
        kind, type_ = _MESSAGING.get(operation, (SpanKind.INTERNAL, None))
        attributes |= self._common
        if type_:
            attributes["messaging.operation.name"] = operation
            attributes["messaging.operation.type"] = type_
            attributes |= _describe_connection(self._client)
        name = f"{operation} {self._stream}"
        opened = self._tracer.start_as_current_span(
            name,
            parent,
            kind,
            attributes,
            links,
            record_exception=False,
            set_status_on_exception=False,
        )
        with opened as span, Exposure() as exposure:
            carrier: dict[str, str] = {}
            if operation == "commit":
                _PROPAGATOR.inject(carrier)
            try:
                yield carrier
            except Exception as error:
                span.set_attribute("error.type", type(error).__qualname__)
                kept = exposure.safe(error)
                if not isinstance(kept, Withheld):
                    span.record_exception(kept)
                span.set_status(StatusCode.ERROR, describe_error(kept))
                raise


def _describe_connection(client: Client) -> Attributes:
    url = client.connected_url
    if url is None:
        return {}
    known = {
        "server.address": url.hostname,
        "server.port": url.port,  # A WebSocket's URL may have none.
        "messaging.client.id": str(client.client_id) if client.client_id else None,
    }
    return {name: value for name, value in known.items() if value}


def _creation_context(record: Record) -> Context:
    """The trace context in which the record was written."""
    carrier = {}
    for name, needle in _NEEDLES.items():
        if value := find_header(record, needle):
            carrier[name] = value.decode(errors="replace")
    return _PROPAGATOR.extract(carrier)


def _link(span: trace.Span, origin: Context, message_id: str) -> None:
    creator = trace.get_current_span(origin).get_span_context()
    if creator.is_valid:
        span.add_link(creator, {_MESSAGE_ID: message_id})
