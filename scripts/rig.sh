# shellcheck shell=bash disable=SC2154
# The throw-away namespaces of scripts/engine and scripts/cluster. Each sets `dir`, and sources this.

NAMESPACES=(/proc/self/ns/{mnt,net,pid,uts})

cgroup_mounts() {
    findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET,FSTYPE,FS-OPTIONS
}

# Refuses unless these are the namespaces that `supervise` made for `dir`. Anywhere else, the steps that
# follow it would mount over the machine's /run, or use the machine's own containerd.
require_own_namespaces() {
    if [[ ! -f $dir/namespaces || $(< "$dir/namespaces") != "$(readlink "${NAMESPACES[@]}")" ]]; then
        echo "${0##*/}: this step runs only in the rig's own namespaces; give no argument after DIR" >&2
        exit 2
    fi
}

# `supervise ARG...` runs the script again in the namespaces, with those and `join`, and clears up after it.
supervise() {
    local target
    export CGROUP=tideyard-${0##*/}-$$
    parents=()
    while read -r target _; do
        parents+=("$target/$CGROUP")
    done < <(cgroup_mounts)
    trap 'find "${parents[@]}" -depth -type d -exec rmdir {} +' EXIT
    trap : HUP INT TERM
    mkdir "${parents[@]}"
    [[ -d $dir ]] || mkdir --mode=755 "$dir"
    env -i HOME="$dir/home" CGROUP="$CGROUP" unshare --mount --net --pid --uts --fork --kill-child \
        bash -c "readlink ${NAMESPACES[*]}"' > "$0" && exec "$@"' "$dir/namespaces" bash "$0" "$@" join
}

# `join_cgroup ARG...` goes on with those and `serve`. Podman has no setting for a cgroup parent, so the
# new cgroup becomes the root of all that the rig sees.
join_cgroup() {
    local target
    while read -r target type _; do
        if [[ $type == cgroup && -f $target/cpuset.cpus ]]; then
            cp "$target"/cpuset.{cpus,mems} "$target/$CGROUP"
        fi
        echo 0 > "$target/$CGROUP/cgroup.procs"
    done <<< "$(cgroup_mounts)"
    exec unshare --cgroup bash "$0" "$@" serve
}

# `replace PATH` hides a file of the machine behind stdin.
replace() {
    cat > "$dir/etc/${1##*/}"
    mount --bind "$dir/etc/${1##*/}" "$1"
}

# `program NAME` makes a shell script of stdin.
program() {
    { echo '#!/bin/sh' && cat; } > "$dir/$1"
    chmod +x "$dir/$1"
}

# `background NAME COMMAND...`
background() {
    "${@:2}" < /dev/null &> "$dir/log/$1" &
}

# Mounts /proc and the cgroups anew, sets `outer_pid`, and writes DIR/join for those who enter later.
enter_namespaces() {
    local target type options controller
    mkdir -p "$dir"/{data,etc,home,log}
    read -r outer_pid _ < /proc/self/stat
    mount -t proc proc /proc

    while read -r target type options; do
        umount "$target"
        mount -t "$type" -o "$options" cgroup "$target"
    done <<< "$(cgroup_mounts)"
    if [[ -f /sys/fs/cgroup/cgroup.controllers ]]; then
        # A v2 cgroup hands its controllers down only once it holds no process itself.
        mkdir /sys/fs/cgroup/rig
        echo 0 > /sys/fs/cgroup/rig/cgroup.procs
        for controller in $(< /sys/fs/cgroup/cgroup.controllers); do
            echo "+$controller" > /sys/fs/cgroup/cgroup.subtree_control
        done
    fi

    program join << END
for list in $(echo /sys/fs/cgroup/*/cgroup.procs); do echo 0 > \$list; done
exec "\$@"
END
}
