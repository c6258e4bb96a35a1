"""The queries of the `diagnose` tool. None of them waits for a table's lock."""

_HERE = "datname = current_database() AND pid <> pg_backend_pid()"
RUNNING = f"""
SELECT pid, query, usename = session_user AS is_mine, extract(epoch FROM now() - query_start)::int AS seconds
FROM pg_stat_activity
WHERE {_HERE} AND state = 'active' AND query_start < now() - interval '1 s' AND backend_type = 'client backend'
ORDER BY query_start
"""
# Our own look-ups are left out.
COSTLY = """
SELECT left(query, 6000) AS query, calls, round(total_exec_time) AS total, round(mean_exec_time::numeric, 1) AS mean,
    pg_get_userbyid(userid) = session_user AS is_mine
FROM {}.pg_stat_statements WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND queryid IS NOT NULL AND query !~ '^SELECT (coalesce\\(pg_catalog.json_agg|CASE WHEN|pg_catalog\\.)'
ORDER BY total_exec_time DESC LIMIT 8
"""
LOCKS = f"""
SELECT pid, state, query, usename = session_user AS is_mine, extract(epoch FROM now() - xact_start)::int AS seconds,
    CASE WHEN wanted IS NULL THEN '{{}}' ELSE pg_blocking_pids(pid) END AS blocked_by, wanted
FROM pg_stat_activity LEFT JOIN (
    SELECT pid, min(CASE WHEN locktype IN ('transactionid', 'tuple') THEN 'a row'
        ELSE mode || ' on ' || coalesce(relnamespace::regnamespace || '.' || relname, locktype) END) AS wanted
    FROM pg_locks LEFT JOIN pg_class c ON c.oid = relation WHERE NOT granted GROUP BY pid) waits USING (pid)
WHERE {_HERE} ORDER BY xact_start
"""
UNUSED = """
SELECT relid::int8 AS oid, indexrelname AS name, relpages * current_setting('block_size')::int8 AS bytes
FROM pg_stat_user_indexes JOIN pg_index USING (indexrelid) JOIN pg_class c ON c.oid = indexrelid
WHERE idx_scan = 0 AND NOT indisunique AND NOT indisexclusion ORDER BY bytes DESC, name
"""
# An index is covered by an equal one, or by a B-tree that starts with its columns. A unique index also enforces a
# constraint, so only an equal one covers it.
DOUBLES = """
WITH indexes AS (
    SELECT indexrelid AS id, indrelid, relname, relam, indisunique OR indisexclusion AS constrains,
        indkey::text AS stored,
        regexp_replace((indexprs, indpred)::text, ':location -?\\d+', '', 'g') AS expressions,
        ARRAY(SELECT (indkey[n], indclass[n], indcollation[n], indoption[n])::text
            FROM generate_series(0, indnkeyatts - 1) n) AS keys, indnatts > indnkeyatts AS includes
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indisvalid AND NOT relispartition AND indrelid >= 16384)
SELECT DISTINCT ON (a.relname, a.id) a.indrelid::int8 AS oid, a.relname AS name, b.relname AS by
FROM indexes a JOIN indexes b ON a.indrelid = b.indrelid AND a.id <> b.id AND a.relam = b.relam
    AND a.expressions = b.expressions
WHERE CASE WHEN a.keys = b.keys AND a.stored = b.stored THEN (a.constrains, b.id) < (b.constrains, a.id)
    ELSE a.relam = 403 AND NOT a.constrains AND NOT a.includes AND a.keys = b.keys[:cardinality(a.keys)] END
ORDER BY a.relname, a.id, b.constrains DESC, b.id
"""
UNINDEXED_KEYS = """
SELECT conrelid::int8 AS oid, ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = conrelid AND attnum = ANY (conkey)
    ORDER BY array_position(conkey, attnum)) AS columns
FROM pg_constraint JOIN pg_class c ON c.oid = conrelid WHERE contype = 'f' AND conparentid = 0 AND NOT EXISTS (
    SELECT FROM pg_index WHERE indrelid = conrelid AND indisvalid AND indpred IS NULL
        AND (indkey::int2[])[0:least(cardinality(conkey), indnkeyatts) - 1] @> conkey)
ORDER BY relpages DESC, conname
"""
VACUUM = """
SELECT * FROM (SELECT relid::int8 AS oid, n_dead_tup AS dead, n_mod_since_analyze AS changed,
    100 * n_dead_tup / greatest(1, n_live_tup + n_dead_tup) AS percent,
    to_char(greatest(last_vacuum, last_autovacuum), 'YYYY-MM-DD HH24:MI') AS vacuumed,
    to_char(greatest(last_analyze, last_autoanalyze), 'YYYY-MM-DD HH24:MI') AS analysed,
    n_mod_since_analyze > 50 + 0.1 * greatest(reltuples, 0) AS is_stale,
    coalesce((SELECT NOT option_value::bool FROM pg_options_to_table(reloptions)
        WHERE option_name = 'autovacuum_enabled'), false) AS is_off
FROM pg_stat_user_tables JOIN pg_class c ON c.oid = relid) tables
WHERE dead > 0 OR is_stale OR is_off ORDER BY dead DESC, changed DESC
"""
WRAPAROUND = """
SELECT current_setting('autovacuum') AS autovacuum, (age(datfrozenxid) / 21474836)::int AS percent
FROM pg_database WHERE datname = current_database()
"""
DATABASE_SIZE = "SELECT pg_database_size(current_database()) AS bytes"
