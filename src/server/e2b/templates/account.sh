# Makes the account $1, with a home, unless it is there.
id -- "$1" >/dev/null 2>&1 && exit
PATH=$PATH:/usr/sbin:/sbin
shell=$(command -v bash || echo /bin/sh)
if command -v useradd >/dev/null; then
    useradd --create-home --shell "$shell" -- "$1"
else
    adduser -D -s "$shell" "$1"
fi
