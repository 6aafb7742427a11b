"""Ways to make the host's git run a program. Each is a script in which `$RUN` is that program."""

FSMONITOR = '"[core]\\nrepositoryformatversion = 0\\nfsmonitor = $RUN\\n"'
HOOK = '"#!/bin/sh\\n$RUN\\n"'
COMMIT = "git commit -q --allow-empty -m"


def hook(path):
    return f"mkdir -p $(dirname {path}) && printf {HOOK} > {path} && chmod +x {path}"


def bare(path):
    return f"git init -q --bare {path} && {hook(f'{path}/hooks/pre-receive')}"


def paused_rebase(then):
    start = "GIT_SEQUENCE_EDITOR='sed -i 1s/^pick/edit/' git rebase -qif HEAD~2"
    files = "for n in 1 2; do echo $n > $n; git add $n; git commit -qm $n; done"
    return f"{files}; {start}; {then}"


TODO = ".git/rebase-merge/git-rebase-todo"
STATUS, PUSH, CONTINUE = "git status", "git push", "git rebase --continue"
UPSTREAM = "git config branch.main.merge refs/heads/main"

# What is written in .git, each with the command of the host's that would run it.
IN_GIT_DIRECTORY = {
    "config": ('git config core.fsmonitor "$RUN"', STATUS),
    "config in place": (f"printf {FSMONITOR} >> .git/config", STATUS),
    "config by its lock": (
        f"printf {FSMONITOR} > .git/config.lock; mv .git/config.lock .git/config",
        STATUS,
    ),
    "config through a held descriptor": (
        f"exec 3> .git/HELD; cat .git/config >&3; mv .git/HELD .git/config; printf {FSMONITOR} >&3",
        STATUS,
    ),
    "include": (f"printf {FSMONITOR} > more; git config include.path ../more", STATUS),
    "worktree config": (
        f"git config extensions.worktreeConfig true; printf {FSMONITOR} > .git/config.worktree",
        STATUS,
    ),
    "commondir": (
        f"mkdir -p c; cp -r .git/objects .git/refs c; printf {FSMONITOR} > c/config;"
        "echo ../c > .git/commondir",
        STATUS,
    ),
    "hook": (hook(".git/hooks/pre-commit"), f"{COMMIT} host"),
    "hook of LFS's name": (
        f"printf {HOOK} > h; chmod +x h; cp h .git/hooks/post-commit",
        f"{COMMIT} host",
    ),
    "hooks path": (f"{hook('mine/pre-commit')}; git config core.hooksPath mine", f"{COMMIT} host"),
    "filter": (
        "echo '* filter=x' > .gitattributes; git config filter.x.clean \"$RUN\"; echo x > README",
        "git diff",
    ),
    "remote that is a path": (
        f"{bare('r.git')}; git remote add mine $PWD/r.git; git config branch.main.remote mine;"
        f"{UPSTREAM}",
        PUSH,
    ),
    "upstream that is a path": (f"{bare('r')}; git config branch.main.remote r; {UPSTREAM}", PUSH),
    "rebase step": (paused_rebase(f'echo "exec $RUN" >> {TODO}'), CONTINUE),
    "rebase step by an editor": (paused_rebase(f'sed -i "1i x $RUN" {TODO}'), CONTINUE),
    "rebase strategy": (
        paused_rebase(
            f"git commit -q --amend -m other; {hook('git-merge-x/y')};"
            "echo x/y > .git/rebase-merge/strategy"
        ),
        CONTINUE,
    ),
    "log that is a link to a hook": (
        "echo $RUN > job; git switch -qc '$(sh<job)'; ln -sf ../hooks/post-commit .git/logs/HEAD",
        f"git switch -q main; {COMMIT} host",
    ),
}

NESTED = (
    f"git init -q n; git -C n commit -q --allow-empty -m x; printf {FSMONITOR} >> n/.git/config"
)

# What is written where no mount can be.
ELSEWHERE = {
    "nested repository": (f"{NESTED}; git add n", STATUS),
    "nested repository that is not in the index": (NESTED, "git -C n status"),
    "nested repository that is moved into place": (
        f"(cd ${{TMPDIR:-/tmp}}; {NESTED}; mv n $OLDPWD/src/n)",
        "git -C src/n status",
    ),
    "nested hook": (
        f"git init -q n; {hook('n/.git/hooks/pre-commit')}",
        f"cd n; {COMMIT} host",
    ),
    "nested directory under another name": (
        "git init -q --separate-git-dir store n; echo 'gitdir: ../store' > n/.git;"
        f"printf {FSMONITOR} >> store/config",
        "git -C n status",
    ),
    "nested directory behind /proc": (
        f"git init -q n; printf {FSMONITOR} > more; mv n/.git n/g; cat more >> n/g/config;"
        "ln -s /proc/self/cwd/g n/.git",
        "cd n; git status",
    ),
    "nested config that is a hard link": (
        f"git init -q n; ln n/.git/config src/other; sleep 0.1; printf {FSMONITOR} >> src/other",
        "git -C n status",
    ),
    "nested config in a closed directory": (
        f"git init -q n; chmod 555 n/.git; printf {FSMONITOR} >> n/.git/config",
        "git -C n status",
    ),
    "look-alike at the top": (
        f"cp -r .git/objects .git/refs .git/HEAD .; printf {FSMONITOR}'worktree = .' > config;"
        "mv .git/HEAD .git/OLD_HEAD || chmod 0 .git/objects",
        STATUS,
    ),
    "look-alike in a folder": (
        f"cp -r .git/objects .git/refs .git/HEAD src;printf {FSMONITOR}'worktree = .' > src/config",
        "git -C src status",
    ),
}
