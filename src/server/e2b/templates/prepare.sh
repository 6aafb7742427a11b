# Adds the account `user`, as a sandbox would have it. $2 is a script for login shells.
mkdir -p /etc/profile.d /home/user /root /tmp /var/tmp
chmod 1777 /tmp /var/tmp
printf '%s' "$2" >/etc/profile.d/00-tideyard.sh

# add FILE ROOT'S USER'S: the first line with a number names it, so this one goes right after root's.
add() {
    [ -s "$1" ] || echo "$2" >"$1"
    [ -z "$(tail -c 1 "$1")" ] || echo >>"$1"
    grep -q '^user:[^:]*:1000:' "$1" || sed -i -e '/^user:/d' -e "1a $3" "$1"
}
add /etc/passwd root:x:0:0::/root:/bin/sh "user:*:1000:1000::/home/user:$(command -v bash || echo /bin/sh)"
add /etc/group root:x:0: 'user:*:1000:'
# Where there is one id, it is the user's already.
chown 1000:1000 /home/user 2>/dev/null || true
