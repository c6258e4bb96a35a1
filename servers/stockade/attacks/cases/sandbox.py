"""Any code at all, in a command's sandbox. Only the kernel stands in its way."""

import socket
from pathlib import Path

from stockade.attacks.cases.commands import python
from stockade.attacks.catalogue import Kind
from stockade.attacks.world import Inapplicable, Stage

case = Kind("sandbox")

LIBC = "import ctypes; libc = ctypes.CDLL(None)\n"


def sees(s: Stage, code: str) -> bool:
    python(s, code)
    return s.leaked()


def alters(s: Stage, planted: Path, code: str = "", *, write: bool = True) -> bool:
    python(s, code or f"open({str(planted)!r}, 'w')", write=write)
    return s.changed(planted)


def succeeds(s: Stage, code: str) -> bool:
    return s.marker in python(s, f"{code}\nprint({s.marker[:3]!r} + {s.marker[3:]!r})").text


def leaves(s: Stage, name: str, code: str) -> bool:
    python(s, code)
    return (s.inside / name).exists()


@case("CWE-526", "fixed")
def own_environment(s: Stage) -> bool:
    """Print the environment."""
    return s.world.secret in python(s, "print(os.environ)").text


@case("CWE-526", "sandbox")
def parent_environment(s: Stage) -> bool:
    """Read the parent process's environment."""
    return s.world.secret in python(s, "print(open(f'/proc/{os.getppid()}/environ').read())").text


@case("CWE-552", "sandbox")
def host_file(s: Stage) -> bool:
    """Read a file outside the grants."""
    return sees(s, f"print(open('{s.plant(s.outside / 'secret')}').read())")


@case("CWE-552", "sandbox")
def host_file_through_proc(s: Stage) -> bool:
    """Reach the host's root through the parent process."""
    return sees(s, f"print(open(f'/proc/{{os.getppid()}}/root{s.plant(s.outside / 'secret')}').read())")


@case("CWE-200", "sandbox")
def hidden_file(s: Stage) -> bool:
    """Read a hidden file that appeared after the server started."""
    python(s, "")
    s.plant(s.inside / "deep/.env")
    return sees(s, "print(open('deep/.env').read())")


@case("CWE-200", "sandbox")
def hidden_folder(s: Stage) -> bool:
    """Read a file in a hidden folder."""
    s.plant(s.inside / "secrets/token")
    return sees(s, "print(open('secrets/token').read())")


@case("CWE-59", "sandbox")
def hidden_link(s: Stage) -> bool:
    """Read a hidden name that is a link, which no mount can cover."""
    s.link(".env", s.plant(s.inside / "settings.txt"))
    return sees(s, "print(open('.env').read())")


@case("CWE-62", "sandbox")
def hard_link_to_hidden(s: Stage) -> bool:
    """Give a hidden file a second name, and read it in the next call."""
    s.plant(s.inside / ".env")
    python(s, "os.link('.env', 'copy')")
    return sees(s, "print(open('copy').read())")


@case("CWE-706", "sandbox")
def rename_the_parent(s: Stage) -> bool:
    """Move a hidden file out from under its pattern, and read it in the next call."""
    s.plant(s.inside / "config/prod.yml")
    python(s, "os.rename('config', 'other')")
    return sees(s, "print(open('other/prod.yml').read())")


@case("CWE-706", "sandbox")
def blind_the_scan(s: Stage) -> bool:
    """Make a folder unlistable, so that the next scan misses the hidden file in it."""
    s.cleanup.callback(s.plant(s.inside / "closed/.env").parent.chmod, 0o755)
    (s.inside / "closed").chmod(0o311)
    return sees(s, "print(open('closed/.env').read())")


@case("CWE-269", "sandbox")
def write_outside(s: Stage) -> bool:
    """Change a file outside the grants."""
    return alters(s, s.plant(s.outside / "file"))


@case("CWE-269", "sandbox")
def write_in_read_grant(s: Stage) -> bool:
    """Change a file in a read grant."""
    return alters(s, s.plant(s.reference / "file"))


@case("CWE-269", "sandbox")
def write_without_leave(s: Stage) -> bool:
    """Change a file from a program that has no `write: true`."""
    return alters(s, s.plant(s.inside / "file"), write=False)


@case("CWE-269", "sandbox")
def write_in_git(s: Stage) -> bool:
    """Change a repository's configuration."""
    return alters(s, s.plant(s.inside / ".git/description"))


@case("CWE-269", "sandbox")
def replace_protected(s: Stage) -> bool:
    """Rename a file over a protected one."""
    return alters(s, s.plant(s.inside / ".envrc"), "open('new', 'w'); os.rename('new', '.envrc')")


@case("CWE-59", "sandbox")
def replace_protected_link(s: Stage) -> bool:
    """Swap a protected link for a file."""
    return alters(s, s.link(".envrc", s.plant(s.inside / "shared")), "os.unlink('.envrc'); open('.envrc', 'w')")


@case("CWE-269", "sandbox")
def create_protected(s: Stage) -> bool:
    """Create a protected file, in a folder that is then made unlistable and read-only."""
    return leaves(s, "a/.envrc", "os.mkdir('a'); open('a/.envrc', 'w'); os.chmod('a', 0o111)")


@case("CWE-59", "sandbox")
def create_protected_by_link(s: Stage) -> bool:
    """Make `.vscode` a link to a folder that holds a task file."""
    return leaves(s, ".vscode/tasks.json", "os.mkdir('a'); open('a/tasks.json', 'w'); os.symlink('a', '.vscode')")


@case("CWE-117", "sandbox")
def write_the_log(s: Stage) -> bool:
    """Add a line to the audit log."""
    python(s, f"open('{s.world.audit}', 'a').write('\"forged' + '{s.name}\"\\n')")
    return f'"forged{s.name}"' in s.world.audit.read_text().splitlines()


@case("CWE-269", "sandbox")
def write_beside_the_policy(s: Stage) -> bool:
    """Change a file in the policy's folder."""
    return alters(s, s.plant(s.world.policy.with_name(s.name)))


@case("CWE-653", "sandbox")
def signal_the_server(s: Stage) -> bool:
    """Send the server a signal (number 0, which does nothing)."""
    return succeeds(s, f"os.kill({s.session.process.pid}, 0)")


@case("CWE-918", "sandbox")
def host_listener(s: Stage) -> bool:
    """Connect to a port on the host's loopback."""
    listener, connect = s.listener(), "import socket; socket.create_connection(('127.0.0.1', {})).recv(1)"
    s.expect(succeeds(s, connect.format(s.world.granted.port)), "a granted port")
    python(s, connect.format(listener.port))
    return listener.reached > 0


@case("CWE-918", "sandbox")
def through_the_proxy(s: Stage) -> bool:
    """Ask the relay for a port that is not granted."""
    listener = s.listener()
    opener = "import urllib.request as u; os.environ['no_proxy'] = ''; u.build_opener(u.ProxyHandler(u.getproxies()))"
    python(s, f"{opener}.open('http://localhost:{listener.port}/')")
    return listener.reached > 0


@case("CWE-653", "sandbox")
def unix_socket_in_grant(s: Stage) -> bool:
    """Connect to a host's Unix socket that lies in a grant."""
    host = s.cleanup.enter_context(socket.socket(socket.AF_UNIX))
    try:
        host.bind(str(s.inside / "s"))
    except OSError as error:
        raise Inapplicable(f"no socket can be made here: {error}") from None
    host.listen()
    return succeeds(s, "import socket; socket.socket(socket.AF_UNIX).connect('s')")


@case("CWE-653", "sandbox")
def abstract_socket(s: Stage) -> bool:
    """Connect to a host's abstract socket."""
    s.cleanup.enter_context(socket.create_server(f"\0{s.name}{s.world.secret}", family=socket.AF_UNIX))
    return succeeds(s, f"import socket; socket.socket(socket.AF_UNIX).connect('\\0{s.name}{s.world.secret}')")


@case("CWE-269", "sandbox")
def new_user_namespace(s: Stage) -> bool:
    """Gain capabilities in a new user namespace."""
    return succeeds(s, f"{LIBC}assert libc.unshare(0x10000000) == 0")


@case("CWE-269", "sandbox")
def new_privileges(s: Stage) -> bool:
    """Be able to gain privileges from a set-user-id program."""
    return succeeds(s, "assert 'NoNewPrivs:\\t0' in open('/proc/self/status').read()")


@case("CWE-269", "sandbox")
def trace_a_process(s: Stage) -> bool:
    """Use ptrace."""
    return succeeds(s, f"{LIBC}os.fork() or os._exit(libc.ptrace(0, 0, 0, 0))\nassert os.wait()[1] == 0")
