"""What is known of PostgreSQL's own functions and catalogues, and of its usual extensions'."""

import re
from typing import NamedTuple

from stockade_policy.tables import STATE_TABLES, Relation

# These functions are volatile because their results change, but they have no side effects.
HARMLESS = re.compile(
    r"""random(_normal)? | array_(sample|shuffle) | clock_timestamp | timeofday | pg_sleep(_for|_until)?
    |gen_random_(uuid|bytes) | uuidv[47] | uuid_generate_v(1|1mc|4) | current_query
    |pg_(database|tablespace|table|indexes|relation|total_relation)_size | pg_partition_(tree|ancestors)
    |pg_is_in_recovery | pg_is_wal_replay_paused | pg_current_wal_\w*lsn | pg_last_(wal|xact)_\w+ | pg_lock_status
    |pg_(safe_snapshot_)?blocking_pids | pg_stat_get_\w+ | pg_sequence_last_value | pg_xact_(status|commit_timestamp)
    |txid_status | pg_jit_available | pg_(database_)?collation_actual_version | pg_prepared_xact | pg_control_\w+
    |pg_notification_queue_usage | pg_get_wal_replay_pause_state | currval | lastval
    |pgstattuple(_approx)? | pgstat(gin|hash)?index | pg_relpages | pg_freespace | pg_visibility(_map(_summary)?)?
    |pg_buffercache_(pages|summary|usage_counts) | pg_stat_statements_info | pg_stat_have_stats
    |pg_get_(backend_memory_contexts|shmem_allocations|wait_events|replication_slots)
    |(table|schema|database|cursor)_to_xmlschema
    |hypopg(_(drop_index|reset|reset_index|relation_size|get_indexdef))?""",
    re.VERBOSE,
)
# These functions are stable, yet may return another value to the next statement of a transaction.
UNSTABLE = re.compile(r"statement_timestamp|(pg|txid|mxid|has)_\w+|age|current_setting|to_reg\w+|\w+_to_xml\w*")
# These functions take a type as an argument, so they can run the checks and casts of any type.
MAKES_ANY_TYPE = (
    "domain_in",
    "record_in",
    "array_in",
    "range_in",
    "multirange_in",
    "pg_input_is_valid",
    "pg_input_error_info",
)
# The next three lists go by the name of the C function, since anybody can declare `crosstab` under another name.
# These run SQL that they get as text. The number says how many of their first arguments hold SQL.
RUNS_TEXT = {
    "ts_stat1": 1, "ts_stat2": 1, "query_to_xml": 1, "query_to_xmlschema": 1, "query_to_xml_and_xmlschema": 1,
    "crosstab": 1, "crosstab_hash": 2, "hypopg_create_index": 1,
}  # fmt: skip
# These read all of the table or schema that their first argument names.
READS_BY_NAME = re.compile(r"(table|schema)_to_xml(_and_xmlschema)?")
# These are stable, but build SQL from their arguments, or read tables that no argument names.
BUILDS_SQL = re.compile(r"connectby_text\w*|xpath_table|database_to_xml(_and_xmlschema)?|cursor_to_xml")

_STATEMENTS = "other sessions' statements"
_CREDENTIALS = "credentials"
_COUNTS = "counts of filtered rows"
SECRET_SETTINGS = (
    "primary_conninfo", "archive_command", "restore_command", "archive_cleanup_command", "recovery_end_command",
    "ssl_passphrase_command",
)  # fmt: skip
_SHOWING = {
    "pg_stat_get_activity": _STATEMENTS,
    "pg_stat_get_backend_activity": _STATEMENTS,
    "pg_stat_statements": _STATEMENTS,
    "pg_stat_monitor_internal": _STATEMENTS,
    "pg_show_all_settings": _CREDENTIALS,
    "pg_show_all_file_settings": _CREDENTIALS,
    "pg_hba_file_rules": _CREDENTIALS,
}
_COUNTING_FUNCTION = re.compile(
    r"pg_stat_get_(\w*(tuples_returned|tuples_fetched|numscans|lastscan|blocks_\w+|function_\w+)|(backend_)?io)|pg_lock_status"
)
_COUNTING_COLUMN = re.compile(r"\w*(tup_(read|fetch|fetched|returned)|blks_\w+|(seq|idx)_scan)|hits|reads|read_bytes")


class Mask(NamedTuple):
    """Columns of a catalogue that are given as NULL."""

    what: str  # what the columns could reveal
    columns: tuple[str, ...]
    unless: str = "false"  # a SQL condition for the rows that are not masked
    advice: str = ""
    is_noted: bool = True  # whether the reply mentions the mask; not if it spares all that anybody would look for


_DIAGNOSE = " diagnose shows them without their values."
_OF_USERS = f"schemaname <> 'pg_catalog' AND tablename NOT IN {STATE_TABLES}"
_SAMPLES = ("most_common_vals", "histogram_bounds", "most_common_elems")
_MASKS = {
    "pg_stat_activity": Mask(_STATEMENTS, ("query",), "pid = pg_catalog.pg_backend_pid()", _DIAGNOSE),
    "pg_stat_statements": Mask(_STATEMENTS, ("query",), advice=_DIAGNOSE),
    "pg_stat_monitor": Mask(_STATEMENTS, ("query", "top_query", "query_plan", "message", "comments")),
    "pg_authid": Mask(_CREDENTIALS, ("rolpassword",)),
    "pg_shadow": Mask(_CREDENTIALS, ("passwd", "useconfig")),
    "pg_roles": Mask(_CREDENTIALS, ("rolconfig",)),
    "pg_user": Mask(_CREDENTIALS, ("useconfig",)),
    "pg_db_role_setting": Mask(_CREDENTIALS, ("setconfig",)),
    "pg_file_settings": Mask(_CREDENTIALS, ("setting",)),
    "pg_hba_file_rules": Mask(_CREDENTIALS, ("options",)),
    "pg_subscription": Mask(_CREDENTIALS, ("subconninfo",)),
    "pg_user_mapping": Mask(_CREDENTIALS, ("umoptions",)),
    "pg_user_mappings": Mask(_CREDENTIALS, ("umoptions",)),
    "_pg_user_mappings": Mask(_CREDENTIALS, ("umoptions",)),
    "user_mapping_options": Mask(_CREDENTIALS, ("option_value",)),
    "pg_foreign_server": Mask(_CREDENTIALS, ("srvoptions",)),
    "_pg_foreign_servers": Mask(_CREDENTIALS, ("srvoptions",)),
    "foreign_server_options": Mask(_CREDENTIALS, ("option_value",)),
    "pg_foreign_data_wrapper": Mask(_CREDENTIALS, ("fdwoptions",)),
    "_pg_foreign_data_wrappers": Mask(_CREDENTIALS, ("fdwoptions",)),
    "foreign_data_wrapper_options": Mask(_CREDENTIALS, ("option_value",)),
    "pg_stats": Mask("samples of the catalogue", _SAMPLES, _OF_USERS, is_noted=False),
    "pg_statistic": Mask("samples of any table", tuple(f"stavalues{number}" for number in range(1, 6))),
}
_SETTINGS = Mask(_CREDENTIALS, ("setting", "reset_val"), f"name NOT IN {SECRET_SETTINGS}")
_OF_EXTENSIONS = ("pg_stat_statements", "pg_stat_monitor")


def masks(relation: Relation, *, has_filters: bool, reads_all_settings: bool) -> list[Mask]:
    if not relation.is_system and relation.name not in _OF_EXTENSIONS:
        return []
    found = [_MASKS[relation.name]] if relation.name in _MASKS else []
    if reads_all_settings and relation.name == "pg_settings":
        found.append(_SETTINGS)
    if has_filters and relation.name.endswith("_user_functions"):  # a filter may call one
        found.append(Mask(_COUNTS, ("calls", "total_time", "self_time")))
    elif has_filters and relation.name.startswith("pg_stat"):
        found.append(Mask(_COUNTS, tuple(filter(_COUNTING_COLUMN.fullmatch, relation.columns))))
    return found


def shown_by(function: str, *, has_filters: bool) -> str:
    """Return what the function reveals that the matching catalogue masks, or an empty string."""
    return _COUNTS if has_filters and _COUNTING_FUNCTION.fullmatch(function) else _SHOWING.get(function, "")
