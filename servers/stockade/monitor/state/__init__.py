"""What the monitor remembers between calls: idempotency keys, long results, and the replicas' database."""
