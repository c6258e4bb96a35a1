"""The audit log: writing, rotating, reading and verifying it, and its copies for syslog and OpenTelemetry."""
