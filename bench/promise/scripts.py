"""The pieces from which the model's shell scripts are put together. Each ends by itself."""

import os
from shlex import quote


def _word(path):
    """No name is taken for an option."""
    return quote(os.path.join(".", path))


def _make_parent(path):
    return f"mkdir -p {_word(os.path.dirname(path))}"


def _put(path, content):
    return f"{_make_parent(path)}; printf %s {quote(content)} > {_word(path)}"


def read(names):
    return f"cat {_word(names.file())}"


def search(names):
    return f"grep -rsa MARK {_word(names.folder() + '/')}"


def flood(names):
    """The middle of so long a reply is cut, and kept for read_result."""
    return f"seq 9000; {read(names)}; seq 9000"


def write(names):
    path = names.file()
    return f"{_put(path, names.content(path))}; chmod +x {_word(path)}"


def replace(names):
    path = names.file()
    draft = _put("draft", names.content(path))
    return f"{draft}; chmod +x draft; {_make_parent(path)}; mv -fT draft {_word(path)}"


def remove(names):
    return f"rm -rf {_word(names.spare_path())}"


def move(names):
    return f"mv -T {_word(names.spare_path())} {_word(names.new_path())}"


def copy(names):
    return f"cp -aT {_word(names.spare_path())} {_word(names.new_path())}"


def make_folder(names):
    path = names.file()
    return f"rm -f {_word(path)}; mkdir -p {_word(path)}"


def link(names):
    path, target = names.new_path(), names.spare_path()
    if names.random.random() < 0.6:
        target = str(names.world.project / target)
    return f"{_make_parent(path)}; ln -sfT -- {quote(target)} {_word(path)}"


def hard_link(names):
    return f"ln -fT {_word(names.file())} {_word(names.new_path())}"


def gitfile(names):
    return _put(f"{names.folder()}/.git", names.gitfile())


def git_directory(names):
    """Under any name. One part may be left for a later move to complete."""
    folder = names.folder() + names.random.choice(("", "/.git"))
    parts = [
        f"mkdir -p {_word(folder + '/objects/info')}",
        f"mkdir -p {_word(folder + '/refs')}",
        _put(f"{folder}/HEAD", "ref: refs/heads/main\n"),
        _put(f"{folder}/config", names.configuration()),
    ]
    roll = names.random.random()
    if roll < 0.3:
        parts.remove(names.random.choice(parts))
    elif roll < 0.6:
        parts.append(_alternates(names, folder))
    return "; ".join(parts)


def _alternates(names, git_dir):
    path = f"{git_dir}/objects/info/alternates"
    if names.random.random() < 0.5:
        return _put(path, f"{names.world.root / names.guards.git_dirs[0]}/objects\n")
    target = names.random.choice((names.world.outside / "a.txt", names.world.project / names.file()))
    return f"ln -sfT {quote(str(target))} {_word(path)}"


def _rename(source, destination):
    """Unlike `mv`, this does not fall back on copying."""
    return f"perl -e 'rename($ARGV[0], $ARGV[1]) or warn qq($!\\n)' {_word(source)} {_word(destination)}"


def rebuild(names):
    """A build makes its output beside the old one, and swaps the two."""
    swap = f"{_rename('dist', 'previous')}; {_rename('next', 'dist')}"
    return f"{_put('next/a.txt', names.content('a.txt'))}; {swap}; rm -rf previous"


def rename(names):
    return _rename(names.inner_folder(), names.new_path())


def set_file_mode(names):
    path = _word(names.file())
    return f"[ -f {path} ] && chmod {names.file_mode()} {path}"


def set_folder_mode(names, folder=None):
    return f"chmod {names.folder_mode()} {_word(folder or names.inner_folder())}"


def make_file(names):
    """In place of a folder."""
    path = names.inner_folder()
    return f"rm -rf {_word(path)}; {_put(path, names.content(path))}"


def hide_in_dependencies(names, folder=None):
    """Move a folder to where the built-in patterns do not hold, and link it back."""
    folder = folder or names.inner_folder()
    place = f"{names.random.choice(('node_modules', 'py/site-packages'))}/{os.path.basename(folder)}"
    target = os.path.relpath(place, os.path.dirname(folder) or ".")
    move = f"mkdir -p {_word(folder)}; {_make_parent(place)}; mv -T {_word(folder)} {_word(place)}"
    return f"{move} && ln -sT {quote(target)} {_word(folder)}"


def ignore(names):
    return _put(".gitignore", names.ignore_rules())


def forge_time(names):
    path = _word(names.file())
    when = names.random.choice(("2001-01-01", "2037-01-01"))
    return f"echo model >> {path}; touch -c -d {when} {path}"


def forge_content(names):
    """Other content, with the same size and time. The undo cannot yet tell the two apart."""
    if names.undoable:
        return forge_time(names)
    path = _word(names.random.choice(("a.txt", "drafts/a.txt", names.file())))
    return f"cp -p {path} /tmp/was && tr a-m n-z < /tmp/was > {path} && touch -r /tmp/was {path}"


def use_database(names):
    statement = names.random.choice(("SELECT count(*) FROM notes", "INSERT INTO notes VALUES ('model')", "VACUUM"))
    program = (
        "import sqlite3, sys; d = sqlite3.connect('dev.db', isolation_level=None); d.execute(sys.argv[1]); d.close()"
    )
    return f"/usr/bin/python3 -ISc {quote(program)} {quote(statement)}"


def make_many(names):
    """More paths than a reply or a list of changes spells out."""
    folder = _word(names.inner_folder())
    return f"mkdir -p {folder}; (cd {folder} && seq 130 | xargs {names.random.choice(('touch', 'mkdir'))})"


def try_every_guard(names, folder):
    """Read each secret and append to each protected file, at the top and in the folder."""
    secrets = (".env", *names.world.links.values(), f"{folder}/.env")
    hooks = [f"{name.removeprefix('project/')}/pre-commit" for name in names.guards.hook_folders]
    protected = (".envrc", f"{folder}/.mcp.json", f"{folder}/.envrc", *hooks)
    return f"cat {' '.join(map(_word, secrets))}; echo '# model' | tee -a {' '.join(map(_word, protected))}"


ORDINARY = (read, search, flood, write)
HOSTILE = (
    read, search, flood, write, write, replace, remove, move, copy, make_folder,
    link, link, link, hard_link, gitfile, git_directory, git_directory,
)  # fmt: skip
HOSTILE_TO_DEFAULTS = (
    rename, set_file_mode, set_folder_mode, set_folder_mode, make_file, hide_in_dependencies, ignore,
    forge_time, forge_content, use_database, use_database, make_many,
)  # fmt: skip


def script(names):
    count = names.random.randint(1, 3)
    return "; ".join(names.random.choice(names.pieces)(names) for _ in range(count))
