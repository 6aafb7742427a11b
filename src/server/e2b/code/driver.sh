# Runs cells, which come on stdin: the variables for one, NUL, its code, NUL. The end of each is marked
# on stdout and on stderr, by NUL, $1 and three digits of status.
__mark=$1
shift
exec 60<&0 61>&1 62>&2 </dev/null
while { IFS= builtin read -rd '' -u 60 __variables && IFS= builtin read -rd '' -u 60 __code; } 2>/dev/null; do
  trap 'return 130 2>/dev/null' INT
  builtin eval "$__variables source /dev/fd/63" 63<<<"$__code" 60<&- 61>&- 62>&-
  {
    __status=$?
    trap : INT
    builtin printf '\0%s%03d' "$__mark" "$__status" >&61
    builtin printf '\0%s%03d' "$__mark" "$__status" >&62
  } 2>/dev/null
done
