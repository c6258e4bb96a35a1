import os

from hypothesis import given, settings
from hypothesis import strategies as st

from stockade_sandbox.links import follow

NAMES = ["a", "b", "model", "one", "two", "..", "."]
PATHS = st.lists(st.sampled_from(NAMES), min_size=1, max_size=4).map("/".join)


@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from(["one", "a/one", "a/two", "model/one", "b/two"]), PATHS), PATHS)
def test_it_ends_where_the_kernel_does_and_looks_up_nothing_of_the_models(tmp_path_factory, links, asked):
    root = tmp_path_factory.mktemp("links") / "1/2/3"
    for name in ("a/b", "b", "model/a"):
        (root / name).mkdir(parents=True)
    for name, text in links.items():
        (root / name).symlink_to(text)
    path = f"{root}/{asked}"
    if os.path.exists(path):
        assert follow(path).end == os.path.realpath(path)
    careful = follow(path, [f"{root}/model"])
    assert not any(step.startswith(f"{root}/model/") for step in careful.steps)
    assert careful.stopped or careful == follow(path)
