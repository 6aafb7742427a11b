"""A clone with large files in LFS and a submodule, from a server that speaks HTTP."""

from pathlib import Path

from compat.lab import Lab
from compat.registries import GIT
from compat.scenario import Scenario, Step

SETTINGS = """
    [alias]
    history = log --format='%H %an %s'
    [pull]
    rebase = true
    [push]
    autoSetupRemote = true
    [lfs]
    locksverify = false
"""


def prepare(lab: Lab, project: Path) -> None:
    home = lab.home
    home.write(".gitconfig", SETTINGS)
    home.write(".config/git/ignore", "*.swp\ncopy\n")
    lab.publish("theme", {"style.css": "body {}\n"})
    engine, game = lab.publish("engine", {"engine.c": "\n"}), lab.publish("game", {"README": "\n"})
    home.sh(
        f"""
        git lfs install --skip-repo && git clone -q {game} . && git submodule -q add {engine}
        git lfs track '*.bin'
        for size in 10000 20000; do
            seq $size > map.bin && git add -A && git commit -qm "Map $size"
        done
        git push -q
        # What a colleague has pushed since.
        git clone -q {game} {lab.remote}/colleague && cd {lab.remote}/colleague
        seq 30000 > music.bin && git add -A && git commit -qm Music && git push -q
        """,
        project,
    )


STEPS = (
    Step(
        "commit a large file",
        """
        seq 40000 > level.bin; touch level.swp; git add -A; git commit -qm Level
        git show HEAD:level.bin; git lfs ls-files; git log --format='%H %an %s'
        """,
        r"oid sha256.*\* level\.bin.*Dev Eloper Level",
    ),
    Step(
        "check out an older one, from LFS's cache",
        "git checkout -q HEAD~2; wc -l map.bin; git checkout -q main; wc -l map.bin",
        "10000.*20000",
    ),
    Step("an alias in the user's config", "git history", "Level"),
    Step("`git pull`, which rebases", "git pull -q; wc -l music.bin; git log -1", "30000", [GIT]),
    Step(
        "commit in the submodule",
        """
        cd engine; echo 'int speed;' > engine.c; git commit -qam Speed
        cd ..; git commit -qam 'Faster engine'; git submodule status
        """,
        "engine",
    ),
    Step(
        "`git submodule add`",
        f"git submodule -q add http://{GIT}/theme.git; git commit -qm Theme; git submodule status",
        "theme",
        [GIT],
    ),
    Step(
        "`git push` a new branch, with all of that",
        "git -C engine push -q; git switch -qc next; git push -q >&2; git status -sb",
        r"next\.\.\.origin/next",
        [GIT],
    ),
    Step(
        "`git clone --recurse-submodules`",
        f"""
        git clone -q --recurse-submodules --branch next http://{GIT}/game.git copy
        wc -l copy/*.bin; cat copy/engine/engine.c
        """,
        r"40000 copy/level\.bin.*int speed",
        [GIT],
    ),
    Step(
        "stash, a worktree, `git gc` and `git lfs prune`",
        """
        seq 5 > map.bin; git stash -q; git worktree add -q copy/tree HEAD~3; wc -l copy/tree/*.bin
        git worktree remove copy/tree; git stash pop -q; git gc -q; git lfs prune >&2; git status -s
        """,
        "M map.bin",
    ),
    Step(
        "carry on outside",
        "git fsck --no-dangling; git lfs fsck; git submodule status; git commit -am Small",
        "fsck OK.*Small",
        on_host=True,
    ),
)
SCENARIO = Scenario("git", prepare, STEPS, {"git-lfs": "git-lfs"})
