"""The compatibility suite. docs/compatibility.md has its results.

1. Fetch. The tools and packages come from the registries that you have configured, into
   target/compat: with pip, npm and cargo, and with micromamba for Node, Go and mise. Nothing else
   uses the network.
2. Set up. In network, mount and PID namespaces of its own, the suite makes a home for an ordinary
   user, also when root starts it. It installs the tools there as people do, and works on each
   project so that the caches fill. It plants canaries in credential files, in variables and in the
   tools' own settings. Its servers are on its loopback: a Python index, an npm registry, a crate
   index, a Go proxy, a Maven mirror, git with LFS, sshd and PostgreSQL.
3. Outside. Each step is a shell script, which must succeed and print what shows that it did its
   job. For a step that names no host, the servers are unreachable.
4. Inside. The home and the servers are put back as they were, and each step runs in a
   `tideyard run` of its own. It must give the same exit code and stdout, draw no warning, and
   change no file of the real home outside the projects and Tideyard's store. A step called "carry
   on outside" runs on the host, on what the sandboxes have left.
5. Search. A search for the canaries must find them outside, and none inside.

The suite fails on any other difference, on a known one that has gone or has another cause, and on a
step that fails outside. Where a known difference has a flag as its remedy, the step is run again
with that.

A scenario that lacks a program is listed as skipped. On Debian, these packages cover all:

    apt-get install --no-install-recommends build-essential chromium default-jdk-headless git \\
      git-lfs junit4 libargs4j-java libmaven-{compiler,install,jar,resources}-plugin-java \\
      libsurefire-java maven openssh-{client,server} postgresql python3-venv

Some parts are stand-ins. The Maven mirror serves Debian's packages of the plugins, and the Go
modules are the suite's own. Playwright's browser is a script in its cache that starts the system's
Chromium. The runtimes of nvm, mise and SDKMAN! are copied into those managers' layouts. The servers
speak plain HTTP.
"""
