"""A span and metrics for each call, if OpenTelemetry's standard variables name a collector."""

import logging
import os
from collections.abc import Callable

from stockade.monitor.audit.log import Record

_sinks: list[Callable[[Record, str, str], None]] = []


def start() -> None:
    named = any(os.environ.get(f"OTEL_EXPORTER_OTLP_{part}ENDPOINT") for part in ("", "TRACES_", "METRICS_"))
    if named and os.environ.get("OTEL_SDK_DISABLED", "").lower() != "true":
        try:
            from stockade.monitor.audit.otel import Exporter
        except ImportError:
            logging.getLogger(__name__).warning("Nothing is exported. Install Stockade with its `otel` extra.")
        else:
            _sinks.append(Exporter().report)


def report(record: Record, user: str, *, known: bool) -> None:
    for sink in _sinks:
        sink(record, record.tool if known else "unknown", user)  # the model must not choose a metric's labels
