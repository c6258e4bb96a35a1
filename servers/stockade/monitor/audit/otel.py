"""The OpenTelemetry exporter, over OTLP/HTTP. It sends no arguments and no results."""

import os
import time

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from stockade.monitor.audit.log import Record


def _is_exported(signal: str) -> bool:
    named = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    return bool(named) and os.environ.get(f"OTEL_{signal}_EXPORTER") != "none"


class Exporter(RandomIdGenerator):
    def __init__(self) -> None:
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "stockade")})
        traces = TracerProvider(resource=resource, id_generator=self)
        if _is_exported("TRACES"):
            traces.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        readers = [PeriodicExportingMetricReader(OTLPMetricExporter())] if _is_exported("METRICS") else []
        meter = MeterProvider(readers, resource).get_meter("stockade")
        self._tracer = traces.get_tracer("stockade")
        self._trace_id = 0
        self._duration = meter.create_histogram("stockade.call.duration", "ms")
        self._refusals = meter.create_counter("stockade.refusals")

    def generate_trace_id(self) -> int:
        return self._trace_id  # so that a span has the same trace id as its line in the audit log

    def report(self, record: Record, tool: str, user: str) -> None:
        self._trace_id = int(record.trace_id, 16)
        milliseconds = sum(record.stages.values())
        decision = record.worker_refusal or record.decision
        rule = record.worker_question or (decision.rule if decision else "")
        labels = {"gen_ai.tool.name": tool, "stockade.outcome": record.outcome}
        span = self._tracer.start_span(
            f"tools/call {tool}",
            TraceContextTextMapPropagator().extract({"traceparent": f"00-{record.trace_id}-{record.parent_span}"}),
            trace.SpanKind.SERVER,
            labels | {"user.name": user, "stockade.rule": rule},
            start_time=time.time_ns() - int(milliseconds * 1e6),
        )
        span.set_status(
            trace.StatusCode.UNSET if record.outcome in ("ok", "repeated", "asked") else trace.StatusCode.ERROR
        )
        span.end()
        self._duration.record(milliseconds, labels)
        if record.outcome == "refused":
            self._refusals.add(1, {"gen_ai.tool.name": tool, "stockade.rule": rule.partition("[")[0]})
