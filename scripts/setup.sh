# shellcheck shell=bash
# Prerequisites of the tests and the linters. Source this from the top of the repository.

VENV=target/venv
ACTIONLINT=target/actionlint/bin/actionlint
# tests/harness/node.py looks in these two.
NODE_PREFIX=target/node
NPM_PREFIX=target/npm
# tests/harness/agents.py looks here.
AGENTS_PREFIX=target/agents
# tests/test_code_notebook.py looks here.
NEWEST_PYTHON_PREFIX=target/python
OLDEST_PYTHON_PREFIX=target/oldest-python
# scripts/cluster looks here.
KUBERNETES_PREFIX=target/kubernetes

# Each system program that a test uses, and the Debian package that has it.
declare -A SYSTEM_PACKAGES=(
    [busybox]=busybox-static
    [bwrap]=bubblewrap
    [cc]=build-essential
    [chromium]=chromium
    [containerd]=containerd
    [curl]=curl
    [docker-registry]=docker-registry
    [dockerd]=docker.io
    [git]=git
    [git-lfs]=git-lfs
    [go]=golang-go
    [hostname]=hostname
    [ip]=iproute2
    [iptables]=iptables
    [javac]=default-jdk-headless
    [make]=make
    [mkfs.xfs]=xfsprogs
    [mmdebstrap]=mmdebstrap
    [newuidmap]=uidmap
    [node]=nodejs
    [npm]=npm
    [openssl]=openssl
    [pgrep]=procps
    [podman]=podman
    [python3]=python3
    [runc]=runc
    [runsc]=runsc
    [setpriv]=util-linux
    [ssh-agent]=openssh-client
    [sshd]=openssh-server
    [ssh]=openssh-client
    [strace]=strace
    [vim]=vim
    [zstd]=zstd
)
# Where the tests' users look for programs; tests/harness/host.py has the same list.
SYSTEM_PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin

in_ci() {
    [[ ${CI:-} == true ]]
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" "$@"
    fi
}

install_system_packages() {
    local program missing=()
    for program in "${!SYSTEM_PACKAGES[@]}"; do
        PATH=$SYSTEM_PATH command -v "$program" > /dev/null ||
            missing+=("${SYSTEM_PACKAGES[$program]}")
    done
    PATH=$SYSTEM_PATH python3 -c 'import ensurepip' 2> /dev/null || missing+=(python3-venv)
    PATH=$SYSTEM_PATH python3 -c 'import pygit2' 2> /dev/null || missing+=(python3-pygit2)
    [[ -x /usr/lib/cni/bridge ]] || missing+=(containernetworking-plugins)
    ((${#missing[@]} > 0)) || return 0
    as_root apt-get update -q
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qy --no-install-recommends "${missing[@]}"
}

# The copy of the requirements is written last, so it also shows that the install finished.
make_venv() {
    if cmp -s tests/requirements.txt "$VENV/requirements.txt" && [[ -x $VENV/bin/python ]]; then
        return
    fi
    if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "The tests need Python 3.11 or later as python3." >&2
        return 1
    fi
    python3 -m venv --clear "$VENV"
    "$VENV/bin/python" -m pip install --quiet --requirement tests/requirements.txt
    cp tests/requirements.txt "$VENV/requirements.txt"
}

is_node_22() {
    "$1" -e 'process.exit(parseInt(process.versions.node) >= 22 ? 0 : 1)' 2> /dev/null
}

# The conformance suite needs Node 22. The clients are content with 20.
install_node() {
    if is_node_22 "$NODE_PREFIX/bin/node" || is_node_22 node; then
        return
    fi
    command -v micromamba > /dev/null && rm -rf "$NODE_PREFIX" &&
        micromamba create --yes --quiet --prefix "$PWD/$NODE_PREFIX" \
            --override-channels --channel conda-forge nodejs=22.22
}

# The first that cells run on.
install_oldest_python() {
    [[ -x $OLDEST_PYTHON_PREFIX/bin/python3.9 ]] || micromamba create --yes --quiet \
        --prefix "$PWD/$OLDEST_PYTHON_PREFIX" --override-channels --channel conda-forge python=3.9
}

# Its multiprocessing no longer forks by default.
install_newest_python() {
    [[ -x $NEWEST_PYTHON_PREFIX/bin/python3.14 ]] || micromamba create --yes --quiet \
        --prefix "$PWD/$NEWEST_PYTHON_PREFIX" --override-channels --channel conda-forge python=3.14
}

# As with the venv, the last copy shows that the install finished.
install_npm_packages() {
    if cmp -s tests/npm/package-lock.json "$NPM_PREFIX/node_modules/installed.json"; then
        return
    fi
    mkdir -p "$NPM_PREFIX" && cp tests/npm/package{,-lock}.json "$NPM_PREFIX" &&
        PATH=$PWD/$NODE_PREFIX/bin:$PATH \
            npm ci --prefix "$NPM_PREFIX" --ignore-scripts --no-audit --no-fund --loglevel=error &&
        cp tests/npm/package-lock.json "$NPM_PREFIX/node_modules/installed.json"
}

# Claude Code and Codex, and with --include=dev the others. Their scripts put their binaries in place.
install_agents() {
    if cmp -s tests/agents/package-lock.json "$AGENTS_PREFIX/node_modules/installed.json"; then
        return
    fi
    mkdir -p "$AGENTS_PREFIX" && cp tests/agents/package{,-lock}.json "$AGENTS_PREFIX" &&
        PATH=$PWD/$NODE_PREFIX/bin:$PATH \
            npm ci --prefix "$AGENTS_PREFIX" "$1" --ignore-scripts --no-audit --no-fund --loglevel=error &&
        PATH=$PWD/$NODE_PREFIX/bin:$PATH \
            npm rebuild --prefix "$AGENTS_PREFIX" --loglevel=error @anthropic-ai/claude-code opencode-ai &&
        cp tests/agents/package-lock.json "$AGENTS_PREFIX/node_modules/installed.json"
}

# Real packages for the built-in templates, chosen for the Python that sandboxes get. Those that the code
# interpreter's installs later, which have a comment, are left out.
fetch_wheels() {
    local wheels=target/wheels lists=(src/policy/{data_science,code_interpreter}.txt) list
    if cat "${lists[@]}" | cmp -s - "$wheels/requirements.txt"; then
        return
    fi
    for list in "${lists[@]}"; do
        grep -v '#' "$list" | system_pip download --requirement /dev/stdin --dest "$wheels" || return
    done
    cat "${lists[@]}" > "$wheels/requirements.txt"
}

system_pip() {
    "$VENV/bin/python" -m pip --python "$(PATH=$SYSTEM_PATH command -v python3)" "$@" \
        --quiet --only-binary :all:
}

# tests/harness/kernels.py looks for it.
install_ipykernel() {
    [[ -f target/ipykernel/ipykernel_launcher.py ]] ||
        system_pip install --target target/ipykernel ipykernel==7.4.0
}

# Only root can start the engines, so nobody else needs their image.
build_image() {
    if in_ci; then
        as_root scripts/image
    elif ((EUID == 0)); then
        scripts/image
    fi
}

# Nor can anybody else start the cluster.
install_kubernetes() {
    if [[ -x $KUBERNETES_PREFIX/bin/kubelet ]] || ! { in_ci || ((EUID == 0)); }; then
        return
    fi
    command -v micromamba > /dev/null && rm -rf "$KUBERNETES_PREFIX" &&
        micromamba create --yes --quiet --prefix "$PWD/$KUBERNETES_PREFIX" \
            --override-channels --channel conda-forge kubernetes-{client,node,server}=1.34 etcd
}

# apt's lists may name a kernel that has been replaced since.
fetch_old_kernel() {
    scripts/old-kernel || { in_ci && as_root apt-get update -q && scripts/old-kernel; }
}

# For .ci/run alone.
install_actionlint() {
    [[ -x $ACTIONLINT ]] || micromamba create --yes --quiet --prefix "$PWD/${ACTIONLINT%/bin/*}" \
        --override-channels --channel conda-forge actionlint=1.7
}

# `lacking WHAT` stops CI. Elsewhere the tests that need it are skipped.
lacking() {
    echo "Could not install $1, which some of the tests need." >&2
    ! in_ci
}

set_up() {
    if in_ci; then
        install_system_packages
    fi
    make_venv
    install_node || lacking "Node 22 (put it or micromamba on PATH)"
    install_oldest_python || lacking "Python 3.9 (put micromamba on PATH)"
    install_newest_python || lacking "Python 3.14 (put micromamba on PATH)"
    install_npm_packages || lacking "the npm packages in tests/npm"
    install_agents --omit=dev || lacking "the agents in tests/agents"
    fetch_wheels || lacking "the wheels of the built-in templates"
    install_ipykernel || lacking "ipykernel"
    build_image || lacking "a container image (it is built with mmdebstrap)"
    fetch_old_kernel || lacking "Debian 12's kernel and QEMU"
    install_kubernetes || lacking "Kubernetes (put micromamba on PATH)"
}
