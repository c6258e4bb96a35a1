import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.monitor.locks.turns import Locks, Turn
from stockade_policy.paths import overlaps

FOLDERS = st.lists(st.sampled_from(["a", "b", "ab"]), max_size=3).map(lambda names: "/" + "/".join(names))
TURNS = st.builds(
    Turn, st.sampled_from(["program", "change"]), st.lists(FOLDERS, min_size=1, max_size=2).map(tuple), st.booleans()
)


@settings(max_examples=100)
@given(TURNS, TURNS)
def test_two_processes_meet_exactly_where_their_folders_overlap(tmp_path_factory, first, second):
    folder = str(tmp_path_factory.getbasetemp() / "state")

    async def enter(turn):
        async with Locks(folder).hold(turn):
            pass

    async def waits():
        async with Locks(folder).hold(first):
            later = asyncio.create_task(enter(second))
            await asyncio.sleep(0)
            waited = not later.done()
        await later
        return waited

    overlapping = any(overlaps(path, second.folders) for path in first.folders)
    assert asyncio.run(waits()) == (overlapping and first.kind == second.kind and (first.exclusive or second.exclusive))
