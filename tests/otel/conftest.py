"""A global provider can be set only once in a process, so these are patched in for one test."""

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from natsoc import Log
from natsoc.testing import FaultProxy


@pytest.fixture
def spans(monkeypatch):
    """The finished spans of one operation."""
    exporter = InMemorySpanExporter()
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return lambda name: [s for s in exporter.get_finished_spans() if s.name.split()[0] == name]


@pytest.fixture
def measured(monkeypatch):
    """Each metric's present point, by name."""
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: provider)

    def collect():
        data = reader.get_metrics_data()
        scopes = data.resource_metrics[0].scope_metrics if data else []
        return {m.name: m.data.data_points[0] for s in scopes for m in s.metrics}

    return collect


@pytest.fixture
async def proxy(natsoc_url):
    async with FaultProxy(natsoc_url) as proxy:
        yield proxy


@pytest.fixture
async def log(spans, measured, proxy, natsoc_stream):
    async with Log(natsoc_stream, subjects=["order.>"]).connect(proxy.url) as log:
        yield log
