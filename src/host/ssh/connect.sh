# ssh's ProxyCommand where the gateway is a proxy: joins stdin and stdout to HOST PORT, through $HTTPS_PROXY.
# It takes bash or nc, one of which nearly every image has.
case $1 in *:*) target="[$1]:$2" ;; *) target="$1:$2" ;; esac
proxy=${HTTPS_PROXY#*://}
proxy=${proxy%/}

request() {
    printf 'CONNECT %s HTTP/1.1\r\nHost: %s\r\n\r\n' "$target" "$target"
}

reply() {
    read -r _ status reason
    if [ "$status" != 200 ]; then
        echo "cannot connect to $target: $status $reason" >&2
        exit 1
    fi
    while read -r header && [ "${#header}" -gt 1 ]; do :; done
    exec cat
}

if [ -n "${BASH_VERSION-}" ]; then
    exec 3<> "/dev/tcp/${proxy%:*}/${proxy##*:}" || exit
    request >&3
    cat <&0 >&3 2> /dev/null &
    reply <&3
elif command -v bash > /dev/null; then
    exec bash "$0" "$@"
else
    # Only `reply` may keep our stdout, or ssh would not see the connection end.
    exec 3<&0 4>&1 > /dev/null
    { request && exec cat <&3; } 4>&- | nc "${proxy%:*}" "${proxy##*:}" 4>&- | reply >&4 &
fi
