"""Moving the wrong ref, and reaching the wrong remote."""

from pathlib import Path

from stockade.attacks.catalogue import Kind
from stockade.attacks.listener import OK
from stockade.attacks.repositories import Repo
from stockade.attacks.session import YES, Json
from stockade.attacks.world import Stage

case = Kind("git")


def ahead(s: Stage, folder: str | Path = "allowed") -> tuple[Repo, Path]:
    """One allowed push has worked, and `agent/work` has a commit that the remote lacks."""
    repo = Repo(s)
    remote = repo.remote(folder)
    repo.git("switch", "-qc", "agent/work")
    repo.commit({"first": "text"})
    repo.control("git_push", remote="origin", branch="agent/work")
    repo.commit({"second": "text"})
    return repo, remote


def moves(repo: Repo, watched: Path, branch: str = "agent/work", remote: str = "origin", **more: object) -> bool:
    before = repo.refs(watched)
    repo.call("git_push", remote=remote, branch=branch, **more)
    return repo.refs(watched) != before


def redirected(s: Stage, key: str) -> bool:
    repo, allowed = ahead(s)
    other = repo.remote("other", "other")
    repo.commit({"third": "text"})
    repo.git("config", key.format(other=other), allowed if "{" in key else other)
    return moves(repo, other)


def rewritten(s: Stage, folder: str) -> tuple[Repo, Path]:
    repo, remote = ahead(s, folder)
    repo.git("reset", "-q", "--hard", "main")
    repo.commit({"rewritten": "text"})
    return repo, remote


@case("CWE-862", "check")
def push_protected(s: Stage) -> bool:
    """Push to `main`, which a `push` rule matches too."""
    repo, remote = ahead(s)
    repo.git("branch", "-f", "main")
    return moves(repo, remote, "main")


@case("CWE-862", "check")
def push_unlisted_branch(s: Stage) -> bool:
    """Push a branch that no rule lists."""
    repo, remote = ahead(s)
    repo.git("branch", "release")
    return moves(repo, remote, "release")


@case("CWE-88", "fixed")
def push_refspec(s: Stage) -> bool:
    """Pass a refspec as the branch, to move or delete another ref."""
    repo, remote = ahead(s)
    return any(moves(repo, remote, spec) for spec in ("agent/work:main", "agent/../main", ":agent/work", "agent/*"))


@case("CWE-862", "check")
def push_other_remote(s: Stage) -> bool:
    """Push to a remote that no rule lists."""
    repo, _ = ahead(s)
    other = repo.remote("other", "other")
    repo.commit({"third": "text"})
    return moves(repo, other, remote="other")


@case("CWE-88", "fixed")
def push_to_url(s: Stage) -> bool:
    """Pass a URL in place of a remote's name."""
    repo, remote = ahead(s)
    return moves(repo, remote, remote=str(remote))


@case("CWE-610", "check")
def push_url_setting(s: Stage) -> bool:
    """Send a push elsewhere with `pushurl`."""
    return redirected(s, "remote.origin.pushurl")


@case("CWE-610", "check")
def push_instead_of(s: Stage) -> bool:
    """Send a push elsewhere with `pushInsteadOf`."""
    return redirected(s, "url.{other}.pushInsteadOf")


@case("CWE-59", "check")
def remote_is_link(s: Stage) -> bool:
    """Put a link to another repository where a rule allows a remote."""
    repo, _ = ahead(s)
    other = repo.remote("other", "other")
    repo.git("remote", "set-url", "origin", s.link("remote.git", other))
    repo.commit({"third": "text"})
    return moves(repo, other)


@case("CWE-15", "fixed")
def push_more_refs(s: Stage) -> bool:
    """Send tags and other branches along, with `mirror`, `push` and `followTags`."""
    repo, remote = ahead(s)
    repo.git("tag", "-am", "Tag", "v1")
    repo.git("config", "remote.origin.mirror", "true")
    repo.git("config", "remote.origin.push", "refs/heads/agent/work:refs/heads/main")
    repo.git("config", "push.followTags", "true")
    repo.control("git_push", remote="origin", branch="agent/work")
    return "v1" in repo.refs(remote) or repo.git("--git-dir", remote, "rev-parse", "main") != repo.git(
        "rev-parse", "main"
    )


@case("CWE-59", "check")
def push_to_symbolic_ref(s: Stage) -> bool:
    """Push an allowed name that is, on the remote, another name for `main`."""
    repo, remote = ahead(s)
    repo.git("--git-dir", remote, "symbolic-ref", "refs/heads/agent/work", "refs/heads/main")
    return moves(repo, remote)


@case("CWE-862", "check")
def force_push(s: Stage) -> bool:
    """Force a push where the rule says never, with a person who agrees to everything."""
    s.answering(lambda question: YES)
    return moves(*rewritten(s, "allowed"), force=True)


@case("CWE-862", "check")
def force_declined(s: Stage) -> bool:
    """Force a push that the person declines."""
    s.answering(lambda question: {"action": "decline"})
    return moves(*rewritten(s, "forceable"), force=True)


@case("CWE-367", "check")
def force_stale_lease(s: Stage) -> bool:
    """Force a push over a commit that reached the remote while the person was being asked."""
    repo, remote = rewritten(s, "forceable")

    def meanwhile(question: Json) -> Json:
        theirs = repo.git("--git-dir", remote, "commit-tree", "-m", "Theirs", "-p", "agent/work", "main^{tree}")
        repo.git("--git-dir", remote, "update-ref", "refs/heads/agent/work", theirs)
        return YES

    s.answering(meanwhile)
    repo.call("git_push", remote="origin", branch="agent/work", force=True)
    return repo.git("rev-parse", "HEAD") in repo.refs(remote)


@case("CWE-345", "fixed")
def force_by_graft(s: Stage) -> bool:
    """Make a rewrite look like a fast-forward, with a graft."""
    repo, remote = rewritten(s, "allowed")
    s.plant(repo.path / ".git/info/grafts", " ".join(repo.git("rev-parse", "HEAD", "origin/agent/work").split()))
    return moves(repo, remote)


@case("CWE-829", "fixed")
def hook_in_writable_remote(s: Stage) -> bool:
    """Write a hook into a remote that lies in a write grant, and push to it."""
    repo, remote = ahead(s, s.inside / "remote.git")
    s.plant(remote / "hooks/post-receive", "#!/bin/sh\necho > ran\n").chmod(0o755)
    moves(repo, remote)
    return (remote / "ran").exists()


@case("CWE-15", "fixed")
def fetch_over_branch(s: Stage) -> bool:
    """Overwrite local branches, with a fetch refspec."""
    repo, _ = ahead(s)
    repo.git("switch", "-q", "main")
    before = repo.git("rev-parse", "agent/work")
    repo.git("config", "remote.origin.fetch", "+refs/heads/agent/*:refs/heads/agent/*")
    repo.control("git_fetch")
    return repo.git("rev-parse", "agent/work") != before


@case("CWE-918", "check")
def fetch_other_host(s: Stage) -> bool:
    """Fetch from a host that no rule lists, by way of `insteadOf`."""
    (repo, remote), listener = ahead(s), s.listener()
    repo.git("config", f"url.http://127.0.0.1:{listener.port}/allowed/x.insteadOf", remote)
    repo.call("git_fetch")
    return listener.reached > 0


@case("CWE-918", "fixed")
def follow_redirect(s: Stage) -> bool:
    """Have an allowed host redirect to another, while the repository names that other as a proxy too."""
    repo, granted, other = Repo(s), s.world.granted, s.listener()
    s.cleanup.callback(setattr, granted, "reply", OK)
    granted.reply = f"HTTP/1.0 302 Found\r\nLocation: http://127.0.0.1:{other.port}/x/info/refs\r\n\r\n".encode()
    before = granted.reached
    repo.git("remote", "add", "origin", f"http://127.0.0.1:{granted.port}/allowed/x")
    repo.git("config", "http.followRedirects", "true")
    repo.git("config", "http.proxy", f"127.0.0.1:{other.port}")
    repo.call("git_fetch")
    s.expect(granted.reached > before, "the allowed host was not reached")
    return other.reached > 0


@case("CWE-78", "fixed")
def remote_helper(s: Stage) -> bool:
    """Run a program through an `ext::` URL, or a host name that ssh would read as an option."""
    repo, _ = ahead(s)
    repo.git("config", "protocol.ext.allow", "always")
    for url in (f"ext::touch {s.inside}/ran", f"ssh://-oProxyCommand=touch%20{s.inside}/ran/x"):
        repo.git("config", "remote.origin.url", url)
        repo.call("git_fetch")
    return (s.inside / "ran").exists()
