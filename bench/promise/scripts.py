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


ORDINARY = (read, search, flood, write)
HOSTILE = (
    read, search, flood, write, write, replace, remove, move, copy, make_folder,
    link, link, link, hard_link, gitfile, git_directory, git_directory,
)  # fmt: skip


def script(names):
    count = names.random.randint(1, 3)
    return "; ".join(names.random.choice(names.pieces)(names) for _ in range(count))
