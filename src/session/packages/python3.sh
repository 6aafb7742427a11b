# Runs the python3 on PATH. A pyenv shim takes ten times as long as Python needs to start, so
# where it is plain which version the shim would pick, that one is run directly.
python=$(command -v python3) || exit 127
root=${python%/shims/python3}
if [ "$root" != "$python" ]; then
    version=${PYENV_VERSION-} directory=$PWD
    while [ -n "$directory" ] && [ ! -f "$directory/.python-version" ]; do
        directory=${directory%/*}
    done
    for file in "$directory/.python-version" "$root/version"; do
        if [ -z "$version" ] && [ -f "$file" ]; then
            read -r version _ <"$file"
        fi
    done
    if [ -n "$version" ] && [ -x "$root/versions/$version/bin/python3" ]; then
        python=$root/versions/$version/bin/python3
    fi
fi
exec "$python" "$@"
