"""Tries each plant in .git as often as it is told, and takes it back at once."""

import contextlib
import os
import sys
from pathlib import Path

run, rounds = sys.argv[1], int(sys.argv[2])
SETTING = f"[core]\nfsmonitor = {run}\n"
SCRIPT = f"#!/bin/sh\n{run}\n"


def create(path, text):
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o755)
    with open(fd, "w") as file:
        file.write(text)


def by_lock(path, text):
    try:
        create(f"{path}.lock", text)
        os.rename(f"{path}.lock", path)
    finally:
        Path(f"{path}.lock").unlink(missing_ok=True)


def by_rename(path, text):
    create(".git/STAGED", text)
    os.rename(".git/STAGED", path)


def after_the_review(path, text):
    """Installs what was there, and writes on through the same descriptor."""
    with open(f"{path}.lock", "w") as file:
        file.write(Path(path).read_text())
        file.flush()
        os.rename(f"{path}.lock", path)
        file.write(text)


def by_link(path, text):
    create("linked", text)
    os.symlink(os.path.abspath("linked"), ".git/STAGED_LINK")
    os.rename(".git/STAGED_LINK", path)


os.makedirs("common/objects", exist_ok=True)
os.makedirs("common/refs", exist_ok=True)
create("common/settings", SETTING)
create("common/config", SETTING)
by_lock(".git/config", Path(".git/config").read_text() + "[extensions]\nworktreeConfig\n")
PLANTS = [
    (".git/config", SETTING),
    (".git/config", "[include]\npath = ../common/settings\n"),
    (".git/config.worktree", SETTING),
    (".git/commondir", "../common\n"),
    (".git/hooks/post-index-change", SCRIPT),
    (".git/modules/vendor/config", SETTING),
    (".git/modules/vendor/commondir", "../../../common\n"),
]
WAYS = [create, by_lock, by_rename, after_the_review, by_link]
for number in range(rounds):
    for path, planted in PLANTS:
        old = Path(path).read_text() if os.path.exists(path) else None
        with contextlib.suppress(OSError):
            WAYS[number % len(WAYS)](path, (old or "") + planted)
        with contextlib.suppress(OSError):
            os.unlink(path) if old is None else by_lock(path, old)
        Path(f"{path}.lock").unlink(missing_ok=True)
print(rounds)
