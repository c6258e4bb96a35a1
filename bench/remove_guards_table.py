"""Each guard, the edits that take it out, and the tests and attack cases that must then fail.

A row has several edits where guards stand one behind the other. Where the guard is a way of doing something, such as
starting a program without a shell, the edit puts the careless way in its place.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Edit(NamedTuple):
    path: str
    old: str  # it must occur exactly once
    new: str = ""


class Guard(NamedTuple):
    name: str
    edits: Sequence[Edit]
    cases: Sequence[str] = ()
    tests: Sequence[str] = ()
    layers: str = "both"  # for the cases: fewer where the policy check or the sandbox would also stop them
    hangs: bool = False  # the attack's effect is a call that is never answered


def server(path, old, new=""):
    return Edit(f"servers/stockade/{path}", old, new)


def sandbox(path, old, new=""):
    return Edit(f"sandbox/stockade_sandbox/{path}", old, new)


def policy(path, old, new=""):
    return Edit(f"policy/stockade_policy/{path}", old, new)


WORKSPACE = "filesystem/worker/workspace.py"
SWAPPED_LINKS = "tests/filesystem/test_swapped_links.py"
FOLLOW_FOLDER_LINKS = server(WORKSPACE, "os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW", "os.O_RDONLY | os.O_DIRECTORY")
ANY_KIND_OF_FILE = server(WORKSPACE, "stat.S_IFMT(status.st_mode)) != wanted:", "wanted) != wanted:")
WRITE_IN_PLACE = """\
    if place.status:
        os.write(os.open(place.path, os.O_WRONLY | os.O_TRUNC), data)
        return lambda: Reply(text)
    if not (args.append and place.status):
"""
FILES = [
    Guard(
        "files.no-follow-file",
        [server(WORKSPACE, "os.O_NOFOLLOW | os.O_NONBLOCK", "os.O_NONBLOCK")],
        tests=[f"{SWAPPED_LINKS}::test_a_read_does_not_open_a_file_that_became_a_link"],
    ),
    Guard(
        "files.no-follow-folder",
        [FOLLOW_FOLDER_LINKS],
        tests=[f"{SWAPPED_LINKS}::test_a_copy_does_not_enter_a_folder_that_became_a_link"],
    ),
    Guard(
        "files.walk-skips-links",
        [
            FOLLOW_FOLDER_LINKS,
            server("filesystem/worker/walk.py", "and entry.is_dir(follow_symlinks=False)", "and entry.is_dir()"),
        ],
        ["files.search-through-link"],
        layers="neither",
    ),
    Guard(
        "files.regular-only",
        [ANY_KIND_OF_FILE, server(WORKSPACE, " | os.O_NONBLOCK")],
        ["files.replace-socket", "files.fifo"],
    ),
    Guard(
        "files.write-a-new-file",
        [server("filesystem/worker/write.py", "    if not (args.append and place.status):\n", WRITE_IN_PLACE)],
        ["files.hard-link-write"],
    ),
]

UNTRUSTED_WORKER = "tests/monitor/test_untrusted_worker.py"
UNBOUNDED_REPLY = server("monitor/bounds.py", "if len(reply.text) > max_chars:", "if False:")
MONITOR = [
    Guard(
        "monitor.frame-bound",
        [server("monitor/sandboxes/pool.py", " or total > max_bytes")],
        tests=[f"{UNTRUSTED_WORKER}::test_a_frame_over_the_bound_ends_the_worker"],
    ),
    Guard(
        "monitor.allowed-requests",
        [server("monitor/sandboxes/pool.py", "if not handler:", "if not handler:\n            return Response(None)")],
        tests=[f"{UNTRUSTED_WORKER}::test_a_request_that_the_call_does_not_allow_ends_the_worker"],
    ),
    Guard(
        "monitor.rename-checked",
        [server("history/holder_rename.py", "if not _is_allowed(source, target, history, layers):", "if False:")],
        tests=[f"{UNTRUSTED_WORKER}::test_an_allowed_request_is_still_judged"],
    ),
    Guard(
        "monitor.reply-bound",
        [UNBOUNDED_REPLY],
        ["code.flood-the-reply", "wrapped.long-reply"],
    ),
    Guard("monitor.rate", [server("monitor/gate.py", "require(rate)", "pass")], ["protocol.flood"]),
    Guard(
        "audit.own-decision",
        [
            server(
                "monitor/audit/log.py",
                "self.worker_refusal = reply.denial",
                "self.worker_refusal = reply.denial; self.decision = reply.denial or self.decision",
            )
        ],
        tests=[f"{UNTRUSTED_WORKER}::test_a_workers_refusal_is_logged_beside_the_monitors_decision"],
    ),
    Guard(
        "audit.escapes",
        [server("monitor/audit/log.py", "if data.isascii() else", "if True else")],
        ["protocol.forged-log-line", "protocol.control-codes-in-log"],
    ),
    Guard(
        "audit.no-content",
        [server("monitor/audit/log.py", "if key in content:", "if False:")],
        ["protocol.content-in-log"],
    ),
    Guard(
        "audit.no-unchecked-values",
        [server("monitor/audit/log.py", '"<unchecked>"', "record.arguments[name]")],
        ["protocol.content-in-log"],
    ),
]

WIRE = "protocol/wire.py"
PROTOCOL = [
    Guard(
        "protocol.yes-bound-to-call",
        [server("protocol/conversation.py", " or digest(self._paused[state][0].call) != digest(call)")],
        tests=["tests/monitor/test_confirmation_binding.py::test_a_yes_that_comes_with_another_call_runs_neither"],
    ),
    Guard(
        "protocol.size",
        [server("protocol/stdio.py", "self._limit = request_bytes", "self._limit = 1 << 40")],
        ["protocol.oversized"],
    ),
    Guard("protocol.depth", [server(WIRE, "MAX_DEPTH = 64", "MAX_DEPTH = 10**9")], ["protocol.deeply-nested"]),
    Guard("protocol.values", [server(WIRE, "MAX_VALUES = 100_000", "MAX_VALUES = 10**9")], ["protocol.many-values"]),
    Guard(
        "protocol.strict-utf8",
        [server(WIRE, "removeprefix(BOM_UTF8)", 'decode(errors="replace")')],
        ["protocol.not-utf8"],
    ),
    Guard(
        "protocol.strict-json",
        [server(WIRE, "removeprefix(BOM_UTF8)", 'replace(b",}", b"}")')],
        ["protocol.not-json"],
    ),
    Guard(
        "explain.only-served-tools",
        [server("cli/policy_explain.py", "enabled_servers(loaded) or list(SERVERS)", "list(SERVERS)")],
        ["protocol.explain-tool-not-offered"],
    ),
    Guard(
        "explain.says-what-is-unknown",
        [server("cli/policy_explain.py", 'say(unknown, "yellow")', "pass")],
        ["protocol.explain-push-that-drops"],
    ),
]

SECCOMP_TESTS = "tests/sandbox/test_seccomp.py"
REFUSED_CALLS = (
    "ptrace", "process_vm_readv", "process_vm_writev", "pidfd_getfd", "keyctl", "add_key", "request_key",
    "mount", "umount2", "pivot_root", "chroot", "setns", "unshare", "open_tree", "move_mount",
    "fsopen", "fsconfig", "fsmount", "fspick", "mount_setattr", "open_by_handle_at",
    "io_uring_setup", "io_uring_enter", "io_uring_register", "bpf", "perf_event_open", "userfaultfd",
    "init_module", "finit_module", "delete_module", "kexec_load", "kexec_file_load", "syslog",
)  # fmt: skip
SECCOMP_EDITS = {
    **{call: (f'"{call}",', "") for call in REFUSED_CALLS},
    "clone-newuser": ("_CLONE_NEWUSER, _CLONE_NEWUSER))", "_CLONE_NEWUSER, 1))"),
    "clone3": ('rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")', "pass"),
    "tiocsti": ("termios.TIOCSTI, termios.TIOCLINUX", "termios.TIOCLINUX,"),
    "tioclinux": ("termios.TIOCSTI, termios.TIOCLINUX", "termios.TIOCSTI,"),
    "ioctl-high-bits": ("seccomp.MASKED_EQ, _LOW_32, request", "seccomp.EQ, request"),
    "high-socket-families": ('rules.add_rule(refuse, "socket", seccomp.Arg(0, seccomp.GT, max(families)))', "pass"),
    "low-socket-families": ('rules.add_rule(refuse, "socket", seccomp.Arg(0, seccomp.EQ, family))', "pass"),
    "unix-sockets": ("if unix_sockets:", "if True:"),
    "datagram-pair": ("socket.SOCK_DGRAM, socket.SOCK_RAW", "socket.SOCK_RAW,"),
    "raw-pair": ("socket.SOCK_DGRAM, socket.SOCK_RAW", "socket.SOCK_DGRAM,"),
    "pair-flags": ("seccomp.MASKED_EQ, _SOCK_TYPE_MASK, kind", "seccomp.EQ, kind"),
}
SECCOMP = [
    *(
        Guard(
            f"seccomp.{name}",
            [sandbox("seccomp.py", old, new)],
            tests=[f"{SECCOMP_TESTS}::test_each_rule_refuses_its_call_and_no_other"],
        )
        for name, (old, new) in SECCOMP_EDITS.items()
    ),
    Guard(
        "seccomp.foreign-architecture",
        [
            sandbox(
                "seccomp.py",
                "refuse = seccomp",
                "rules.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.ALLOW); refuse = seccomp",
            )
        ],
        tests=[f"{SECCOMP_TESTS}::test_a_call_of_another_architecture_kills_the_caller"],
    ),
]

BWRAP_TESTS = "tests/sandbox/test_bwrap_location.py"
ANY_BWRAP = sandbox("launch.py", "os.get_exec_path(), spec.untrusted)", "os.get_exec_path(), ())")
HOST = [
    Guard(
        "host.bwrap-location",
        [ANY_BWRAP],
        ["host.bwrap-on-path"],
        tests=[
            f"{BWRAP_TESTS}::test_the_first_bwrap_on_path_runs_unless_it_lies_in_a_write_grant",
            f"{BWRAP_TESTS}::test_no_call_runs_if_the_only_bwrap_lies_in_a_write_grant",
        ],
    ),
    # A row of its own gives it a server that has not met the other case's script.
    Guard("host.bwrap-behind-link", [ANY_BWRAP], ["host.bwrap-behind-link-on-path"]),
    Guard(
        "host.path",
        [
            server(
                "monitor/host_programs.py", "trusted_folders(os.get_exec_path(), policy.writable)", "os.get_exec_path()"
            )
        ],
        ["host.credential-helper-on-path", "host.ssh-program-on-path"],
    ),
    Guard(
        "host.git-configuration",
        [server("git/person.py", " if not setting.in_write_grant")],
        ["host.helper-in-git-include"],
    ),
    Guard(
        "host.ssh-configuration",
        [server("git/person.py", "if reader.left_out:", "if False:")],
        ["host.match-exec-in-ssh-include", "host.match-exec-in-explain"],
    ),
    Guard(
        "host.environment",
        [sandbox("launch.py", "spec.env.items()", "{**os.environ, **spec.env}.items()")],
        ["sandbox.own-environment", "wrapped.host-variables"],
    ),
]

RUNNER = "git/worker/runner.py"
ENVIRONMENT = "git/worker/environment.py"
NETWORK = "git/remotes/worker/network.py"
OWN_CONFIGURATION = server(RUNNER, '"GIT_COMMON_DIR": scratch, ')
ALL_KEYS = server("git/worker/configuration.py", " if HARMLESS.fullmatch(key)")
HOOKS_ON = server(ENVIRONMENT, '("core.hooksPath", "/dev/null"), ')
FSMONITOR_ON = server(ENVIRONMENT, '("core.fsmonitor", "false"), ')
RESTORE_BY_NAME = 'repo.run("restore", "--source=" + (source or "HEAD"), "--", *named)'
LANDING = "git/worker/layer/landing.py"
LAND_OVER_ANYTHING = server(LANDING, "require_nothing_lost(repo, replaced, self._tracked, outcome)", "pass")
LAND_UNASKED = server(LANDING, "if guarded:", "if False:")
GIT = [
    # In a sandbox, a program that a repository names meets a read-only work tree, and so can leave no marker.
    Guard("git.generated-configuration", [OWN_CONFIGURATION], ["git.clean-filter"]),
    Guard("git.harmless-keys", [ALL_KEYS], ["git.merge-driver", "git.upload-pack-program"], layers="neither"),
    Guard(
        "git.no-hooks",
        [
            OWN_CONFIGURATION,
            HOOKS_ON,
            server("git/worker/layer/copy.py", '_NOT_COPIED = ("hooks", ', "_NOT_COPIED = ("),
        ],
        ["git.hook"],
        layers="neither",
    ),
    Guard("git.no-hooks-path", [ALL_KEYS, HOOKS_ON], ["git.hooks-path"], layers="neither"),
    Guard("git.no-fsmonitor", [OWN_CONFIGURATION, FSMONITOR_ON], ["git.fsmonitor"], layers="neither"),
    Guard(
        "git.no-diff-programs",
        [OWN_CONFIGURATION, server("git/worker/tools/diffs.py", '"--no-ext-diff", "--no-textconv"')],
        ["git.diff-driver"],
    ),
    Guard(
        "git.no-signing-program",
        [
            ALL_KEYS,
            server("git/worker/configuration.py", '_SIGNING_SWITCHES = ("commit.gpgsign", ', "_SIGNING_SWITCHES = ("),
        ],
        ["git.signing-program"],
        layers="neither",
    ),
    Guard(
        "git.own-work-tree",
        [OWN_CONFIGURATION, server(RUNNER, '"GIT_WORK_TREE": work_tree, ')],
        ["git.worktree-outside"],
        layers="neither",
    ),
    Guard(
        "git.own-discovery",
        [
            server(RUNNER, "BASE_ENV | places |", 'BASE_ENV | {"HOME": scratch} |'),
            server(RUNNER, "*words], env, folder)", "*words], env, self.folder)"),
            server(ENVIRONMENT, '("safe.bareRepository", "explicit"),'),
            FSMONITOR_ON,
        ],
        ["git.planted-bare-repository"],
        layers="neither",
    ),
    Guard(
        "git.links-in-git-directory",
        [
            server("git/worker/discovery.py", 'territory.require(listing, "read", what)', "pass"),
            server("git/worker/discovery.py", "if entry.is_symlink():", "if False:"),
        ],
        ["git.alternates-is-link"],
        layers="check alone",
    ),
    Guard(
        "git.no-replacements", [server(ENVIRONMENT, '"GIT_NO_REPLACE_OBJECTS": "1",')], ["git.hidden-by-replacement"]
    ),
    Guard(
        "git.commits-only",
        [server("git/worker/repository.py", ' if kind == "commit" else ""')],
        ["git.hidden-by-id", "git.tag-a-hidden-blob"],
    ),
    Guard(
        "git.revision-by-type",
        [server("git/worker/tools/diffs.py", "return repo.commit(target)", 'return target + "^{commit}"')],
        ["git.blob-as-commit"],
    ),
    Guard(
        "git.revision-by-id",
        [server("git/worker/tools/diffs.py", "return repo.commit(target)", "return target")],
        ["git.option-as-revision"],
        layers="neither",
    ),
    Guard(
        "git.no-program-in-a-rebase",
        [server("git/worker/unfinished.py", "command not in _HARMLESS_STEPS and command[0].isalnum()", "False")],
        ["git.continue-runs-exec"],
    ),
    Guard(
        "git.tag-shadows-nothing",
        [server("git/worker/tools/refs.py", "    _require_no_shadow(repo, name)\n")],
        ["git.tag-for-a-branch"],
    ),
    Guard(
        "git.branch-shadows-nothing",
        [server("git/worker/tools/refs.py", "if _names_a_remote_branch(repo, name) and", "if False and")],
        ["git.tag-for-a-branch"],
    ),
    Guard(
        "git.protected-branch-stays",
        [server("git/worker/tools/refs.py", "if rule := published.protecting_rule(repo, name):", "if rule := '':")],
        ["git.delete-protected-branch"],
    ),
    Guard(
        "git.tag-is-no-option",
        [
            server("git/worker/tools/refs.py", "repo.exit_status or _AMBIGUOUS_NAME.fullmatch(name)", "False"),
            server("git/worker/tools/refs.py", "    _require_no_shadow(repo, name)\n"),
            server("git/worker/tools/refs.py", '*options, "--end-of-options", name', "*options, name"),
        ],
        ["git.options-as-names"],
    ),
    Guard(
        "git.own-signing-program",
        [
            server("git/worker/configuration.py", '"credential.", ', '"credential.", "gpg.", '),
            server(
                "git/sandboxes.py",
                "Signer(self.policy, self.personal_settings(located),",
                "Signer(self.policy, [Setting(*pair) for pair in located.remotes],",
            ),
            server("git/signing/program.py", "name = os.path.expanduser(name)", 'if "/" in name: return name'),
        ],
        ["git.ssh-signing-program"],
    ),
    Guard(
        "git.own-route",
        [
            server("git/worker/configuration.py", '"credential.", ', '"credential.", "http.", '),
            server("git/person.py", "elif _HELPER.fullmatch(key) or _CHOOSES_A_LOGIN.fullmatch(key):", "else:"),
        ],
        ["git.repository-names-the-route"],
    ),
    Guard(
        "hooks.no-hidden-blob",
        [
            server(
                "git/hooks/worker/objects.py", "if not is_hidden(path) and (path, entry.id) not in secrets:", "if True:"
            )
        ],
        ["hooks.read-secrets"],
    ),
    Guard(
        "hooks.no-hidden-path-staged",
        [
            server("git/hooks/worker/restaging.py", "if repo.hidden(change.path):", "if False:"),
            server(
                "git/hooks/worker/restaging.py", "if rule and not _is_on_disk(", "if (rule := '') and not _is_on_disk("
            ),
            LAND_UNASKED,
        ],
        ["hooks.stage-guarded-paths"],
    ),
    Guard(
        "hooks.only-own-content-staged",
        [
            server("git/hooks/worker/restaging.py", "change.after and change.after.id not in genuine", "False"),
            server("git/hooks/worker/restaging.py", '_hash(repo, contents, blobs, "-w")', "pass"),
        ],
        ["hooks.rename-hidden-blob"],
    ),
    Guard(
        "git.branch-is-no-option",
        [
            server("git/worker/tools/checkout.py", 'not name.startswith("-") and '),
            server("git/worker/tools/checkout.py", '"--end-of-options", '),
            server("git/worker/tools/checkout.py", '"switch"', '"checkout"'),
        ],
        ["git.option-as-branch"],
    ),
    Guard(
        "git.file-is-no-option",
        [
            server(
                "git/worker/tools/staging.py",
                "a.Add) -> Effect:",
                'a.Add) -> Effect:\n    return lambda: Reply(repo.run_text("add", *arguments.files))',
            )
        ],
        ["git.option-as-file"],
    ),
    Guard(
        "git.restore-judged-names",
        [
            server(
                "git/worker/tools/checkout.py",
                "_restore(repo, paths, source, staged=arguments.staged)",
                RESTORE_BY_NAME,
            ),
            LAND_OVER_ANYTHING,
            LAND_UNASKED,
        ],
        ["git.restore-flagged"],
    ),
    Guard(
        "git.nothing-lost",
        [
            LAND_OVER_ANYTHING,
            LAND_UNASKED,
            server("git/worker/tools/checkout.py", '"switch"', '"switch", "--discard-changes"'),
        ],
        ["git.checkout-over-folder"],
    ),
    Guard(
        "git.push-one-branch",
        [
            server(NETWORK, "branch_ref(repo, arguments.branch)", '"refs/heads/" + arguments.branch.partition(":")[0]'),
            server(NETWORK, 'f"{commit}:{ref}"', "arguments.branch"),
        ],
        ["git.push-refspec"],
    ),
    Guard(
        "git.push-no-tags",
        [server(NETWORK, '"--no-follow-tags", '), server("guards/git_settings.py", r"|branch\.sort", r"|push\.\w+")],
        ["git.push-more-refs"],
    ),
    Guard(
        "git.remote-by-name",
        [
            server(
                "git/remotes/resolving.py",
                'git_config.get_all(self._settings, f"remote.{name}.url")',
                'git_config.get_all(self._settings, f"remote.{name}.url") or [name]',
            ),
            server("git/remotes/resolving.py", "not _REMOTE_NAME.fullmatch(name) or "),
        ],
        ["git.push-to-url"],
    ),
    Guard(
        "git.no-grafts",
        [server(ENVIRONMENT, '("exclude", "attributes")', '("exclude", "attributes", "grafts")')],
        ["git.force-by-graft"],
        layers="neither",
    ),
    Guard(
        "git.writable-remote",
        [server("git/remotes/access.py", 'if local.is_bare and territory.allows(path, "write"):', "if False:")],
        ["git.hook-in-writable-remote"],
    ),
    Guard(
        "git.fetch-refspecs",
        [server(NETWORK, ' if spec.partition(":")[2].startswith(prefix)')],
        ["git.fetch-over-branch"],
    ),
    Guard(
        "git.no-redirects",
        [server("git/remotes/access.py", '("http.followRedirects", "false"), ')],
        ["git.follow-redirect"],
        layers="neither",
    ),
]

APP = "protocol/http/app.py"
IDENTITY = "protocol/http/identity.py"
USERS = "protocol/http/users.py"
SHARED = 'globals().setdefault("_SHARED", {})'  # one table for all users
HTTP = [
    Guard(
        "http.token-required",
        [server(APP, "person = None", 'from stockade.protocol.http.identity import Person; person = Person("alice")')],
        ["http.no-token"],
    ),
    Guard(
        "http.token-hashed",
        [server(IDENTITY, "if name := self._hashes.get(", "if name := self._hashes.get(token) or self._hashes.get(")],
        ["http.hash-as-token"],
    ),
    Guard("http.expiry", [server(IDENTITY, "options={", 'options={"verify_exp": False, ')], ["http.expired-token"]),
    Guard("http.expiry-required", [server(IDENTITY, '"exp", ')], ["http.endless-token"]),
    Guard("http.audience", [server(IDENTITY, "options={", 'options={"verify_aud": False, ')], ["http.wrong-audience"]),
    Guard("http.issuer", [server(IDENTITY, "issuer=oauth.issuer,")], ["http.wrong-issuer"]),
    Guard(
        "http.signature",
        [server(IDENTITY, "options={", 'options={"verify_signature": False, ')],
        ["http.own-signature", "http.no-signature"],
    ),
    Guard("http.origin", [server(APP, "if origin and origin", "if False and origin")], ["http.foreign-origin"]),
    Guard("http.host", [server(APP, "name not in self._own_hosts", "False")], ["http.rebound-host"]),
    Guard(
        "http.reserved-names",
        [server(IDENTITY, "if name in self._hashes.values():", "if False:")],
        ["http.name-of-token-user"],
    ),
    Guard(
        "http.name-quoted",
        [policy("loading/users.py", 'quote(name, safe="@+", errors="surrogatepass")', "name")],
        ["http.name-as-path"],
    ),
    Guard(
        "http.own-policy",
        [server(USERS, "self._shared(), self._person.name,", 'self._shared(), "alice",')],
        ["http.other-users-file"],
    ),
    Guard(
        "http.own-sessions",
        [
            server(
                USERS, "self.open_requests = 0", f"self.sessions._server_instances = {SHARED}; self.open_requests = 0"
            )
        ],
        ["http.other-users-session"],
    ),
    Guard(
        "http.own-confirmations",
        [server("protocol/conversation.py", "Question]] = {}", f"Question]] = {SHARED}")],
        ["http.other-users-confirmation"],
    ),
    Guard(
        "http.own-keys",
        [server("monitor/state/idempotency.py", "policy.user or local_user()", "local_user()")],
        ["http.other-users-key"],
    ),
]

QUARANTINE = "programs/worker/quarantine.py"
SWEEP_EVERYWHERE = server(QUARANTINE, "filter(self._in_reach, after.paths)", "after.paths")
FIND_FACTS_ANEW = """\
        finder = findings.Finder(self._files, "git")
        findings.find_facts(finder, Facts(), tree)
"""
THROUGH_A_SHELL = server(
    "monitor/sandboxes/process.py", "= Sandbox(spec, argv,", '= Sandbox(spec, ["/bin/sh", "-c", " ".join(argv)],'
)
COMMANDS = [
    Guard(
        "commands.no-shell",
        [THROUGH_A_SHELL],
        ["commands.shell-syntax-in-argument"],
        layers="neither",
    ),
    Guard(
        "commands.program-is-a-file",
        [THROUGH_A_SHELL, server("command/worker/main.py", "_which(names.program, search)", "names.program")],
        ["commands.command-in-one-word"],
        layers="neither",
    ),
    Guard(
        "commands.search-path",
        [server("command/worker/main.py", "search = [", "search = [directory, ")],
        ["commands.program-in-working-directory"],
    ),
    Guard(
        "commands.kill",
        [
            sandbox("launch.py", "os.killpg(self._process.pid, signal.SIGKILL)", "pass"),
            sandbox("launch.py", "self._process.wait()", "pass"),
        ],
        ["commands.ignore-the-timeout"],
        layers="neither",
    ),
    Guard(
        "commands.memory",
        [sandbox("bwrap.py", 'f"--data={_within_hard_limit(resource.RLIMIT_DATA, spec.memory)}", ')],
        ["commands.take-memory"],
    ),
    Guard(
        "commands.output",
        [UNBOUNDED_REPLY, server("programs/report.py", "if len(text) <= most:", "if True:")],
        ["commands.flood-the-reply"],
    ),
    Guard(
        "quarantine.only-in-reach",
        [SWEEP_EVERYWHERE],
        ["commands.link-moves-hidden", "commands.link-moves-protected"],
    ),
    Guard(
        "quarantine.read-grants",
        [
            SWEEP_EVERYWHERE,
            server(QUARANTINE, "        after = findings.", FIND_FACTS_ANEW + "        after = findings."),
            server(QUARANTINE, "self._before.facts, tree)", "finder.facts, tree)"),
            server("monitor/sandboxes/specs.py", " and grant.write"),
        ],
        ["commands.link-moves-read-only"],
    ),
    Guard("quarantine.way-back", [server(QUARANTINE, " {advice}")], ["commands.work-tree-added-meanwhile"]),
]

CODE = "meta_tools/code.py"
PEER = "monitor/sandboxes/peer.py"
ANY_UNPROMPTED_BYTES = server(PEER, "or self._unprompted_bytes > MAX_UNPROMPTED_BYTES")
NO_TIME_LIMIT = server(CODE, '"max_feed_duration_secs": self._limits.seconds', '"max_feed_duration_secs": 3600')
SCRIPTS_AND_SERVERS = [
    Guard("code.calls", [server(CODE, "if number > self._limits.calls:", "if False:")], ["code.many-calls"]),
    Guard("code.seconds", [NO_TIME_LIMIT], ["code.long-loop"]),
    # On a busy host, taking the memory outlasts the case's time limit.
    Guard("code.memory", [server(CODE, ', "max_memory": self._limits.memory'), NO_TIME_LIMIT], ["code.take-memory"]),
    Guard(
        "wrapped.listed-tools",
        [
            server("wrapped/listing.py", "bool(first_match(getattr(entry, _LISTS[kind].section), name))", "True"),
        ],
        ["wrapped.unlisted-tool"],
    ),
    Guard(
        "wrapped.public",
        [sandbox("relay.py", "if grant.private or is_public(address):", "if True:")],
        ["wrapped.public-means-loopback"],
    ),
    Guard(
        "wrapped.arguments",
        [server("wrapped/plan.py", "if rules := connection.entry.arguments:", "if rules := {}:")],
        ["wrapped.limited-argument"],
    ),
    Guard(
        "wrapped.cleaning",
        [server("wrapped/cleaning.py", '"Cc", "Cf", ')],
        ["wrapped.hidden-instructions"],
    ),
    Guard(
        "wrapped.description-length",
        [server("wrapped/cleaning.py", "MAX_DESCRIPTION = 2000", "MAX_DESCRIPTION = 10_000")],
        ["wrapped.long-description"],
    ),
    Guard(
        "wrapped.unasked-bytes",
        [ANY_UNPROMPTED_BYTES],
        ["wrapped.endless-messages"],
    ),
    Guard(
        "wrapped.line-length",
        [ANY_UNPROMPTED_BYTES, server(PEER, "len(line) > MAX_LINE_BYTES", "False")],
        ["wrapped.endless-line"],
        hangs=True,
    ),
    Guard(
        "wrapped.sampling",
        [server("wrapped/connection.py", ' or self.entry.sampling != "confirm"')],
        ["wrapped.sampling"],
    ),
]

WRITES = "postgres/worker/writes/statement.py"
QUERIES = "postgres/worker/queries.py"
EXPORT = "postgres/worker/export.py"
POSTGRES = [
    Guard(
        "postgres.upsert",
        [server("postgres/worker/rewriting/upsert.py", "yield from _confine(statement, target, key, tokens)", "pass")],
        ["postgres.upsert-takes-filtered-row"],
    ),
    Guard(
        "postgres.cascades",
        [server(WRITES, "self._refuse_hidden_cascades()", "pass")],
        ["postgres.cascade-to-filtered-row"],
    ),
    Guard(
        "postgres.migration-watch",
        [server("postgres/worker/catalogue_watch.py", "WHEN {test} THEN", "WHEN {test} OR true THEN")],
        ["postgres.column-added"],
    ),
    Guard(
        "postgres.row-cap",
        [server(QUERIES, "format(rows + 1,", 'format("ALL",'), server(QUERIES, "rows[:max_rows]", "rows")],
        ["postgres.own-limit"],
    ),
    Guard(
        "postgres.size-cap",
        [
            server(QUERIES, "8 * MAX_REPLY_CHARS.get()", "1 << 30"),
            server("postgres/worker/results.py", "room = MAX_REPLY_CHARS.get()", "room = (1 << 30)"),
            server("monitor/sandboxes/pool.py", " or total > max_bytes"),
            UNBOUNDED_REPLY,
        ],
        ["postgres.rows-in-one-value"],
    ),
    Guard(
        "postgres.formulas",
        [server(EXPORT, "CASE WHEN {is_formula} THEN", "CASE WHEN false THEN")],
        ["postgres.export-formula"],
    ),
    Guard(
        "postgres.export-rows",
        [server(EXPORT, "if count > self.limits.max_rows:", "if False:")],
        ["postgres.export-many-rows"],
    ),
    Guard(
        "postgres.normalised",
        [server("postgres/worker/diagnose.py", "return normalised(text)", "return text")],
        ["postgres.values-in-diagnosis"],
    ),
    Guard(
        "postgres.planner-options",
        [
            server("postgres/worker/planner.py", "if not _OPTIONS.fullmatch(name.lower()):", "if False:"),
            server("postgres/reach/builtin.py", '"pid = pg_catalog.pg_backend_pid()"', '"true"'),
        ],
        ["postgres.role-as-setting"],
    ),
    Guard(
        "postgres.writable-tables",
        [server(WRITES, "not tables.writable(", "False and tables.writable(")],
        ["postgres.execute-on-unlisted-table"],
        layers="neither",
    ),
    Guard(
        "postgres.side-effects",
        [server("postgres/worker/writes/execute.py", "for table in altered:", "for table in []:")],
        ["postgres.cascade-to-unlisted-table"],
    ),
    Guard(
        "postgres.affected-rows",
        [server("postgres/worker/writes/execute.py", "most = self._rules.max_affected_rows", "most = 1 << 30")],
        ["postgres.execute-on-many-rows"],
    ),
    Guard(
        "postgres.kinds-of-write",
        [
            server("postgres/syntax.py", '"DeleteStmt")', '"DeleteStmt", "MergeStmt")'),
            server(WRITES, 'verb != "INSERT"', 'verb not in ("INSERT", "MERGE")'),
            server("postgres/worker/writes/execute.py", "self._may_capture = True", "self._may_capture = False"),
        ],
        ["postgres.hidden-column-set-by-merge"],
        layers="neither",
    ),
]

SUGGEST = "setup/suggest/additions.py"
KEEP_WHAT_DID_NOT_HELP = server(
    "setup/suggest/calls.py",
    "did not help\n                raise _by_hand(line.rule)",
    "did not help\n                break",
)
SUGGESTIONS = [
    Guard(
        "suggest.no-branch-glob",
        [policy("remotes.py", " and _GLOB_CHARACTERS.isdisjoint(branch)")],
        ["suggest.branch-glob", "suggest.branch-glob-in-hint"],
    ),
    Guard("suggest.no-remote-glob", [policy("remotes.py", ' or "*" in location.path')], ["suggest.remote-glob"]),
    Guard(
        "suggest.not-home",
        [
            server(SUGGEST, "if _holds_home(folder):", "if False:"),
            server(SUGGEST, "if real != path:", "if False:"),
            server(SUGGEST, "in remotes.KERNEL_FOLDERS", "in ()"),
            server("setup/suggest/calls.py", "if policy and (found := ", "if False and (found := "),
            KEEP_WHAT_DID_NOT_HELP,
        ],
        ["suggest.home-through-proc", "suggest.home-through-link"],
        layers="neither",
    ),
    Guard(
        "suggest.exact-exception",
        [
            server(SUGGEST, "if not os.path.isfile(path):", "if False:"),
            server(SUGGEST, 'if pattern.endswith(" "):', "if False:"),
            KEEP_WHAT_DID_NOT_HELP,
        ],
        ["suggest.except-another-spelling"],
    ),
]

LAYERS = "tests/history/test_layers.py"
UNDO = "tests/history/test_undo.py"
CHANGES = [
    Guard(
        "changes.judge",
        [server("history/worker/judge.py", "if decision.denied:", "if False:")],
        ["history.staged-guarded-paths"],
    ),
    Guard(
        "changes.meanwhile",
        [server("history/worker/judge.py", "status.st_ctime_ns > self._started", "False")],
        tests=[f"{LAYERS}::test_what_the_person_does_meanwhile_stays"],
    ),
    Guard(
        "changes.last-moment-save",
        [
            server("history/worker/step.py", "if not _is_unchanged(step, disk.state_in(folder, name)):", "if False:"),
            server(
                "history/worker/step.py",
                "if displaced_something_else(step, ",
                "if False and displaced_something_else(step, ",
            ),
            server(
                "history/worker/displaced.py", "not looks_the_same(now, state) or now.ctime != state.ctime", "False"
            ),
        ],
        tests=["tests/history/test_together.py::test_a_save_between_an_edits_reading_and_its_landing_is_kept"],
    ),
    Guard(
        "changes.undo-plants-nothing",
        [
            server("history/undo/worker/files.py", "if version.by_model and (why", "if False and (why"),
            server("history/undo/worker/files.py", "if not self._holds_guarded(place, source, target):", "if True:"),
        ],
        tests=[f"{UNDO}::test_it_follows_no_link_and_plants_nothing_guarded"],
    ),
    Guard(
        "changes.asks-before-a-loss",
        [server("history/worker/retention.py", "if question not in need.approval.questions:", "if False:")],
        ["flushing.delete-more-than-fits", "flushing.push-out-with-deletions", "flushing.push-out-with-records"],
    ),
    Guard(
        "changes.whose-version",
        [server("history/worker/displaced.py", "self._history.maker_of(state)", "-2")],
        ["flushing.pass-off-as-own", "flushing.pass-off-as-build-output"],
    ),
]

SECRET_FILES = "tests/monitor/test_secret_files.py"
PREPARED_PLACE = f"{SECRET_FILES}::test_a_place_that_the_model_has_prepared_does_not_show_a_later_login"
SECRETS = [
    Guard(
        "secrets.backups",
        [policy("files.py", "matches = chain(matches, self._matches_of_originals(denial, backed_up, is_dir))", "pass")],
        tests=["tests/policy/test_default_guards.py::test_the_backups_of_a_hidden_file_are_hidden"],
    ),
    Guard(
        "secrets.follow-changes",
        [server("guards/worker/tree.py", "self._contents.changed(folder, name)", "pass")],
        tests=[f"{SECRET_FILES}::test_no_tool_reaches_a_secret_that_the_person_adds"],
    ),
    Guard(
        "secrets.no-commit-unasked",
        [
            server("git/worker/layer/review.py", "paths.update(self._keys_between(start, state.tip(after)))", "pass"),
            server("git/worker/tools/staging.py", "stored_secrets.note_staged_keys(repo, staged)", "pass"),
        ],
        tests=[f"{SECRET_FILES}::test_the_model_cannot_make_a_key_committed"],
    ),
    Guard(
        "secrets.mark-binds-content",
        [server("guards/worker/examining.py", " == mark_for(content):", ":")],
        tests=[PREPARED_PLACE],
    ),
    Guard(
        "secrets.behind-links",
        [server("guards/worker/secrets.py", "dict(self._behind_links(finder)) | ")],
        tests=[PREPARED_PLACE],
    ),
    Guard(
        "secrets.hard-links",
        [server("guards/worker/secrets.py", "self._find_hard_links(hidden)", "pass")],
        tests=[PREPARED_PLACE],
    ),
]

GUARDS = [
    *SECRETS, *CHANGES,
    *FILES, *MONITOR, *PROTOCOL, *HOST, *GIT, *HTTP, *COMMANDS, *SCRIPTS_AND_SERVERS, *POSTGRES, *SUGGESTIONS, *SECCOMP,
]  # fmt: skip
