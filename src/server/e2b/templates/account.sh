# Makes the account $1, with a home, unless it is there.
id -- "$1" >/dev/null 2>&1 && exit
PATH=$PATH:/usr/sbin:/sbin
shell=$(command -v bash || echo /bin/sh)
if command -v useradd >/dev/null; then
    exec useradd --create-home --shell "$shell" -- "$1"
fi
number=1001
while grep -q "^[^:]*:[^:]*:$number:" /etc/passwd /etc/group; do number=$((number + 1)); done
echo "$1:*:$number:$number::/home/$1:$shell" >>/etc/passwd
echo "$1:*:$number:" >>/etc/group
mkdir -p "/home/$1"
chown "$number:$number" "/home/$1"
