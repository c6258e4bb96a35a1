"""A repository's work trees share one `info/exclude`. A line that one project added may now serve another."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from stockade.setup.adopt import out_of_git, records
from stockade.setup.adopt.records import Record


def hand_over(path: Path, leaving: Record, text: str) -> set[str]:
    """The lines of `leaving` that must stay in `text`. Each now belongs to the first run that needs it."""
    added = out_of_git.lines_added(leaving.before or "", leaving.after) & set(text.splitlines())
    kept: set[str] = set()
    for backup, other in list(records.every()):
        if other.project in ("", leaving.project) or records.is_exclude(Path(other.path)):
            continue
        line = out_of_git.line_for(Path(other.path), path)
        if line not in added - kept:
            continue
        kept.add(line)
        heir = records.folder_for(path) / backup.name
        if heir.exists():
            record = msgspec.json.decode(heir.read_bytes(), type=Record)
        else:
            record = replace(
                leaving, before=text, after=text, project=other.project, project_identity=other.project_identity
            )
        before = out_of_git.without_lines(record.before or "", {line})
        records.save(heir, replace(record, before=before, after=out_of_git.with_lines(record.after, [line])))
    return kept
