# The program of a bash context. A request is the command that sources a cell, NUL, the cell's code, NUL.
# Replies are those of protocol.rs, spelt out; $1 is the end of their marker.
__mark=$1
shift
exec 60<&0 61>&1 62>&2 </dev/null
shopt -s expand_aliases
trap : INT
builtin printf '\377%s\3\11\0\5\0\0\0ready' "$__mark"
while { IFS= builtin read -rd '' -u 60 __command && IFS= builtin read -rd '' -u 60 __code; } 2>/dev/null; do
  trap 'return 130 2>/dev/null' INT
  # A stray `break` or `continue` leaves this loop, and not the one that serves requests.
  for __once in 1; do builtin eval "$__command" 63<<<"$__code" 60<&- 61>&- 62>&-; done
  {
    __status=$?
    builtin set +ex
    trap : INT
    builtin printf '\377%s\3\21\0\6\0\0\0status\3\0\0\0%03d' "$__mark" "$__status" >&61
    builtin printf '\377%s\3\10\0\4\0\0\0done' "$__mark" >&62
    builtin printf '\377%s\3\10\0\4\0\0\0done' "$__mark" >&61
  } 2>/dev/null
done
