# Runs the command $3 as E2B does: in a login shell, in $2 or else the home. $1 is the directory that has `sudo`.
if [ -n "$2" ]; then cd "$2" || exit; else cd 2>/dev/null; fi
PATH=$1:$PATH exec "$(command -v bash || echo sh)" -l -c "$3"
