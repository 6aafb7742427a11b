"""Makes each kind of edit once, at places that the seed picks, below `tree`.

Arguments: the seed, a directory on the same mount that no checkpoint holds, and edits to leave out.
"""

import mmap
import os
import random
import shutil
import sys
from pathlib import Path

chance, away = random.Random(sys.argv[1]), Path(sys.argv[2])


def entries(wanted):
    return sorted(
        path
        for parent, directories, files in os.walk("tree")
        for path in (os.path.join(parent, name) for name in (directories, files)[wanted == "file"])
        if not os.path.islink(path) and not path.endswith(".gitignore")
    )


KNOWN = {kind: entries(kind) for kind in ("file", "directory")}


def some(kind):
    while not os.path.exists(path := chance.choice(KNOWN[kind])) or os.path.islink(path):
        pass
    return Path(path)


def name():
    return f"n{chance.getrandbits(32):x}"


def text():
    return chance.randbytes(4).hex().encode()


def append(path=None):
    with open(path or some("file"), "ab") as file:
        file.write(text())


def keep_size_and_time():
    before = (path := some("file")).stat()
    with open(path, "r+b") as file:
        file.write(text()[: before.st_size])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate_without_opening():
    os.truncate(some("file"), chance.randrange(1, 8))


def write_through_a_mapping():
    with open(some("file"), "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] = text()[0]


def write_through_a_passing_link():
    os.link(some("file"), link := away / name())
    append(link)
    link.unlink()


def link_twice():
    os.link(some("file"), some("directory") / name())


def write_through_lasting_links():
    for link in sorted(away.glob("lasting-*")):
        append(link)
    os.link(some("file"), away / f"lasting-{name()}")


def edit_while_away():
    directory = some("file").parent
    directory.rename(moved := away / name())
    append(min(it for it in moved.iterdir() if it.is_file() and it.name != ".gitignore"))
    moved.rename(directory)


def create():
    (directory := some("directory") / name() / name()).mkdir(parents=True)
    append(directory / name())
    append(some("directory") / name())
    (some("directory") / name()).symlink_to(name())


def delete():
    some("file").unlink()


def replace():
    append(new := away / name())
    new.rename(some("file"))


def rename_file():
    some("file").rename(some("directory") / name())


def swap_directories():
    one, other = some("directory"), some("directory")
    if not (one.is_relative_to(other) or other.is_relative_to(one)):
        one.rename(spare := Path("tree") / name())
        other.rename(one)
        spare.rename(other)


def make_anew():
    directory = some("file").parent
    shutil.copytree(directory, copy := away / name(), symlinks=True)
    shutil.rmtree(directory)
    shutil.copytree(copy, directory, symlinks=True)


def change_kind():
    (path := some("file")).unlink()
    path.mkdir()
    KNOWN["file"].remove(str(path))


def change_modes():
    some("file").chmod(chance.choice([0o600, 0o640, 0o755]))
    some("directory").chmod(chance.choice([0o700, 0o750, 0o775]))


def change_rules():
    """In place, and for directories that lie deeper."""
    rules = Path(chance.choice(["tree", "tree/d0", "tree/d1"])) / ".gitignore"
    if rules.parent.is_dir():
        rules.write_text(chance.choice(["", f"s{chance.randrange(6)}/\n"]))


def only_read():
    for _ in range(50):
        some("file").read_bytes()


EDITS = [
    append,
    keep_size_and_time,
    truncate_without_opening,
    write_through_a_mapping,
    write_through_a_passing_link,
    link_twice,
    write_through_lasting_links,
    edit_while_away,
    create,
    delete,
    replace,
    rename_file,
    swap_directories,
    make_anew,
    change_kind,
    change_modes,
    change_rules,
    only_read,
]
for edit in chance.sample(EDITS, len(EDITS)):
    if edit.__name__ not in sys.argv[3:]:
        edit()
