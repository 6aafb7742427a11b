# A login shell's /etc/profile replaces PATH. This brings back the one that it was started with.
if [ -n "${BASH_VERSION-}" ]; then
    while IFS= read -rd '' entry; do
        case $entry in PATH=*) given=${entry#PATH=} ;; esac
    done </proc/$$/environ
else
    given=$(tr '\0' '\n' </proc/$$/environ | sed -n 's/^PATH=//p')
fi 2>/dev/null
PATH=${given:+$given:}$HOME/.local/bin:$PATH
unset entry given
