"""The filesystem server. At the usual size the small file has 3 kB, and the wide folder 200 entries."""

from speed_rows.model.row import ONCE, SLOW, Row, only_stockade
from speed_rows.model.servers import REFERENCE_FILESYSTEM, Serve
from speed_rows.model.works import Memory, Program, sum_of_peaks
from speed_rows.model.worlds import FILES, ONE_FILE, TEXT, add_modules, write

OURS = Serve(files={"write": ["$tree"]}, filesystem={})
UNCAPPED = Serve(files={"write": ["$tree"]}, filesystem={}, limits={"output_chars": 10**8})
WITH_HIDE_RULES = Serve(
    files={"write": ["$tree"], "hide": lambda side: [f"*.secret{number}" for number in range(20 * side.scale)]},
    filesystem={},
)
SMALL = {"path": "$tree/small.txt"}
WIDE = {"path": "$tree/wide"}
SEARCH = {"path": "$tree", "pattern": "**/*util*"}


def shared(name, arguments, server=OURS, **options):
    """A tool that the reference has too. The row's name starts with the tool's."""
    tool = name.partition(":")[0]
    return Row(name, FILES, server.call(tool, **arguments), REFERENCE_FILESYSTEM.call(tool, **arguments), **options)


def searching(name, pattern):
    ours = OURS.call("search_text", path="$tree", pattern=pattern).expecting(r"\.py")
    return Row(name, FILES, ours, Program("rg", "-j1", "-n", pattern, "$tree", label="`rg -j1`"), target=2)


def new_text(side):
    """It differs each time, so that the history must keep each version."""
    return f"{TEXT * side.scale}<{side.number}>"


def add_big_log(side):
    with open(side.tree / "big.log", "wb") as log:
        for _ in range(200 * side.scale):
            log.write(b"a line of 32 bytes in a big log\n" * 32768)


def next_mark(side):
    side.remembered |= {"old": side.remembered["new"], "new": f"<{side.number}>"}


def first_mark(side):
    side.remembered["new"] = "<first>"
    (side.tree / "edited.txt").write_text(f"{TEXT * side.scale}<first>")


ROWS = [
    shared("directory_tree", {"path": "$tree"}, UNCAPPED),
    shared("read_text_file:hide_rules", SMALL, WITH_HIDE_RULES),
    shared("search_files:hide_rules", SEARCH, WITH_HIDE_RULES, pace=SLOW),
    shared("read_text_file", SMALL, target=0.5),
    shared("read_text_file:tail", {"path": "$tree/typing.py", "tail": 10}),
    shared("read_file", SMALL),
    shared("read_media_file", {"path": "$tree/picture.png"}),
    shared("read_multiple_files", {"paths": [f"$tree/{name}.py" for name in ("abc", "bisect", "keyword", "this")]}),
    shared("list_directory", WIDE, target=0.7),
    shared("list_directory_with_sizes", WIDE),
    shared("get_file_info", SMALL),
    shared("list_allowed_directories", {}),
    shared("search_files", SEARCH, pace=SLOW),
    searching("search_text", "getaddrinfo"),
    searching("search_text:regex", r"def \w+_timeout\("),
    shared("write_file", {"path": "$tree/written.txt", "content": new_text}, target=1.0),
    shared("write_file:new", {"path": "$tree/wide/new$number.txt", "content": new_text}),
    shared(
        "edit_file",
        {"path": "$tree/edited.txt", "edits": [{"oldText": "$old", "newText": "$new"}]},
        setup=[first_mark],
        prepare=[next_mark],
        target=1.0,
    ),
    shared("create_directory", {"path": "$tree/wide/folder$number"}),
    shared(
        "move_file",
        {"source": "$tree/moving.txt", "destination": "$tree/wide/moved$number.txt"},
        prepare=[write("moving.txt", new_text)],
    ),
    Row(
        "copy_file",
        FILES,
        OURS.call("copy_file", source="small.txt", destination="wide/copy$number.txt"),
        Program("cp", "small.txt", "wide/copy$number.txt"),
    ),
    Row(
        "delete_file",
        FILES,
        OURS.call("delete_file", path="doomed.txt"),
        Program("rm", "doomed.txt"),
        prepare=[write("doomed.txt", new_text)],
    ),
    Row(
        "move_file:folder",
        ONE_FILE,
        OURS.call("move_file", source="$tree/from$number", destination="$tree/to$number"),
        REFERENCE_FILESYSTEM.call("move_file", source="$tree/from$number", destination="$tree/to$number"),
        prepare=[add_modules("from$number")],
        pace=SLOW,
    ),
    Row(
        "copy_file:folder",
        ONE_FILE,
        OURS.call("copy_file", source="modules", destination="copy$number"),
        Program("cp", "-a", "modules", "copy$number"),
        setup=[add_modules("modules")],
        pace=SLOW,
    ),
    Row(
        "delete_file:folder",
        ONE_FILE,
        OURS.call("delete_file", path="doomed", recursive=True),
        Program("rm", "-r", "doomed"),
        prepare=[add_modules("doomed")],
        pace=SLOW,
    ),
    Row(
        "memory:big_file",  # 200 MB at the usual size
        ONE_FILE,
        Memory(
            sum_of_peaks,
            OURS.call("read_text_file", path="big.log"),
            OURS.call("read_text_file", path="big.log", tail=10),
            OURS.call("read_text_file", path="big.log", offset=6_000_000),
            OURS.call("search_text", path="big.log", pattern="absent"),
        ),
        Memory(sum_of_peaks, OURS.call("read_text_file", **SMALL)),
        setup=[only_stockade(add_big_log)],
        pace=ONCE,
    ),
]
