"""The options that other drivers and hosted services put in a database URL, and that are safe to ignore.

An option stays off this list if the connection would be less protected without it, or would reach another server:
Prisma's `sslaccept=strict` and `sslidentity`, or JDBC's `readOnly`, `channelBinding` and `targetServerType`.
"""

# fmt: off
_WITH_ANY_VALUE = frozenset({
    # Prisma
    "schema", "pgbouncer", "connection_limit", "pool_timeout", "socket_timeout", "statement_cache_size",
    "max_connection_lifetime", "max_idle_connection_lifetime",
    # node-postgres. `url.timeout` reads `statement_timeout`.
    "statement_timeout", "query_timeout", "lock_timeout", "idle_in_transaction_session_timeout", "uselibpqcompat",
    "connectionTimeoutMillis", "idleTimeoutMillis", "keepAlive", "binary",
    # Postgres.js
    "max", "idle_timeout", "max_lifetime", "prepare",
    # JDBC
    "ApplicationName", "currentSchema", "connectTimeout", "loginTimeout", "socketTimeout", "tcpKeepAlive",
    "prepareThreshold", "preparedStatementCacheQueries", "preparedStatementCacheSizeMiB", "preferQueryMode",
    "defaultRowFetchSize", "reWriteBatchedInserts", "binaryTransfer", "stringtype", "autosave",
    "assumeMinServerVersion", "loggerLevel", "useUnicode", "characterEncoding",
    # Go's pgx and lib/pq
    "pool_max_conns", "pool_min_conns", "pool_max_conn_lifetime", "pool_max_conn_lifetime_jitter",
    "pool_max_conn_idle_time", "pool_health_check_period", "default_query_exec_mode", "statement_cache_capacity",
    "pool_min_idle_conns", "description_cache_capacity", "binary_parameters", "search_path", "timezone", "TimeZone",
    # golang-migrate
    "x-migrations-table", "x-migrations-table-quoted", "x-statement-timeout", "x-multi-statement",
    "x-multi-statement-max-size",
    # asyncpg, psycopg, SQLAlchemy and Django
    "command_timeout", "min_size", "max_size", "prepare_threshold", "prepared_statement_cache_size", "async_fallback",
    "pool_size", "pool_recycle", "pool_pre_ping", "max_overflow", "conn_max_age", "conn_health_checks",
    # Rails, Ecto and Doctrine
    "pool", "timeout", "encoding", "reconnect", "checkout_timeout", "reaping_frequency", "schema_search_path",
    "advisory_locks", "min_messages", "prepared_statements", "queue_target", "queue_interval", "serverVersion",
    "charset",
    # Supabase
    "supa", "workaround", "pool_mode",
})
# fmt: on

# These values only turn a check off.
_WITH_ONE_VALUE = {
    "sslaccept": "accept_invalid_certs",
    "sslfactory": "org.postgresql.ssl.NonValidatingFactory",
    "gssEncMode": "disable",
}

# The `sslmode` for each value of `ssl`, which node-postgres, JDBC and asyncpg take. `no-verify` is node-postgres's own.
SSL_MODES = {
    **dict.fromkeys(("", "1", "true", "on", "yes"), "require"),
    **dict.fromkeys(("0", "false", "off", "no"), "disable"),
    **{mode: mode for mode in ("disable", "allow", "prefer", "require", "verify-ca", "verify-full", "no-verify")},
}


def is_safe_to_ignore(key: str, value: str) -> bool:
    return key in _WITH_ANY_VALUE or _WITH_ONE_VALUE.get(key) == value
