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
    "assumeMinServerVersion", "loggerLevel",
    # Go's pgx and lib/pq
    "pool_max_conns", "pool_min_conns", "pool_max_conn_lifetime", "pool_max_conn_lifetime_jitter",
    "pool_max_conn_idle_time", "pool_health_check_period", "default_query_exec_mode", "statement_cache_capacity",
    "binary_parameters", "search_path", "timezone", "TimeZone",
    # SQLAlchemy, Rails, Ecto and Doctrine
    "prepared_statement_cache_size", "pool", "encoding", "prepared_statements", "pool_size", "serverVersion", "charset",
    # Supabase
    "supa", "workaround",
})
# fmt: on

# These values only turn a check off.
_WITH_ONE_VALUE = {"sslaccept": "accept_invalid_certs", "sslfactory": "org.postgresql.ssl.NonValidatingFactory"}


def is_safe_to_ignore(key: str, value: str) -> bool:
    return key in _WITH_ANY_VALUE or _WITH_ONE_VALUE.get(key) == value
