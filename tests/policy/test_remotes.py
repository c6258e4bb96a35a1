import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade_policy.model import Git, Remote
from stockade_policy.remotes import decide_remote, parse
from stockade_policy.scalars import BadValue

RULES = Git(remotes=(Remote("git@example.com:acme/*", push=("agent/*", "ma*")),))


def allowed(url, branch=None, rules=RULES):
    try:
        return not decide_remote(rules, [parse(url)], branch)[0].denied
    except BadValue:
        return False


@pytest.mark.parametrize(
    "url",
    [
        "git@example.com:acme/shop.git",
        "ssh://git@example.com:22/acme/shop",
        "https://me:pw@EXAMPLE.com.:443/acme/shop.git/",
        "git+ssh://example.com/acme/%73hop",
    ],
)
def test_one_remote_in_many_spellings(url):
    assert allowed(url) and allowed(url, "agent/a/b")
    assert not allowed(url, "release") and not allowed(url, "main") and not allowed(url, "maSTER")


@pytest.mark.parametrize(
    "url",
    [
        "https://example.com.evil.test/acme/shop",
        "https://example.com@evil.test/acme/shop",
        "https://evil.test/example.com/acme/shop",
        "https://evil.test#@example.com/acme/../shop",
        "https://example.com/acme/../evil",
        "https://example.com/acme/%2e%2e",
        "https://example.com/acme/%252e%252e",
        "https://example.com/acme/a%2fb",
        "https://example.com/acme-evil/shop",
        "https://example.com:8443/acme/shop",
        "http://example.com/acme/shop",
        "git://example.com/acme/shop",
        "ssh://-oProxyCommand=x@example.com/acme/shop",
        "/example.com/acme/shop",
    ],
)
def test_lookalikes(url):
    assert not allowed(url)


def test_no_rules_and_no_branches_allow_nothing():
    assert not allowed("git@example.com:acme/shop", rules=Git())
    assert not allowed("git@example.com:a", "x", Git(remotes=(Remote("git@example.com:a"),)))


PIECES = [
    "https://",
    "ssh://",
    "example.com",
    "evil",
    "acme",
    "shop",
    "@",
    ":",
    "/",
    "..",
    "%2f",
    "%40",
    "#",
    "\\",
    "22",
]


@given(st.lists(st.sampled_from(PIECES), max_size=4), st.lists(st.sampled_from(PIECES), max_size=3))
def test_git_is_given_the_place_that_was_judged(before, after):
    url = "".join([*before, "example.com/acme/shop", *after])
    if allowed(url):
        again = parse(parse(url).url)
        assert again.host == "example.com" and again.path.strip("/").startswith("acme/") and not again.password
