"""Programs that only start another one, and may stand in front of Stockade in a client's entry."""

import re
from pathlib import PureWindowsPath

# For each, the options whose value is the next word.
_VALUED = {
    "env": {"-u", "--unset", "-C", "--chdir", "-a", "--argv0"},
    "nice": {"-n", "--adjustment"},
    "systemd-run": {
        "-p", "--property", "-u", "--unit", "-E", "--setenv", "-M", "--machine", "-H", "--host", "--description",
        "--slice", "--service-type", "--uid", "--gid", "--nice", "--working-directory", "--expand-environment",
    },
    "wsl": {"-d", "--distribution", "--distribution-id", "-u", "--user", "--cd", "--shell-type"},
    "lima": {"--shell", "--workdir"},
    "limactl": {"--shell", "--workdir", "--log-level", "--log-format"},
}  # fmt: skip


def program_name(word: str) -> str:
    """Without its folder, in Linux's or Windows's spelling, and without the ending that Windows gives a program."""
    path = PureWindowsPath(word)
    return path.stem.lower() if path.suffix.lower() in (".exe", ".cmd") else path.name


def _after_options(words: list[str], valued: set[str]) -> list[str]:
    while words and words[0].startswith("-"):
        if words[0] == "--":
            return words[1:]
        is_bundle = re.fullmatch(r"-[A-Za-z]+", words[0]) and f"-{words[0][-1]}" in valued  # such as -qp
        words = words[2:] if words[0] in valued or is_bundle else words[1:]
    return words


def launched(words: list[str]) -> list[str]:
    """The command that runs in the end. Empty if the launchers name none."""
    while words and (name := program_name(words[0])) in _VALUED:
        words = words[1:]
        if name == "wsl" and words[:1] == ["~"]:
            words = words[1:]
        words = _after_options(words, _VALUED[name])
        if name == "limactl":
            if words[:1] != ["shell"]:
                return []
            instance_and_command = _after_options(words[1:], _VALUED[name])
            words = _after_options(instance_and_command[1:], set())
        while words and re.match(r"\w+=", words[0]):
            words = words[1:]
    return words
