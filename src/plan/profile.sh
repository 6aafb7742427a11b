command -v python >/dev/null || python() { python3 "$@"; }
if [ -n "${BASH_VERSION-}" ] && [ -f ~/.bashrc ]; then
    . ~/.bashrc
fi
