#!/bin/bash
# `installed.sh NAME PROGRAM [COMMAND...]` tries those commands of an installed Tideyard, by default all
# three, in a new project under $HOME. scripts/check-install runs it.
set -euo pipefail
name=$1 tideyard=$2
shift 2
(($#)) || set -- run mcp serve

try_run() {
    "$tideyard" run -- sh -c 'echo made > inside && ! cat ../outside 2> /dev/null'
    [[ $(< inside) == made ]]
}

try_mcp() {
    coproc server { TIDEYARD_LOG=warn "$tideyard" mcp --workspace .; }
    ask() {
        echo "{\"jsonrpc\": \"2.0\", \"id\": 1, \"method\": \"$1\", \"params\": $2}" >&"${server[1]}"
        read -rt 60 reply <&"${server[0]}"
    }
    ask initialize '{"protocolVersion": "2025-06-18", "capabilities": {}, '\
'"clientInfo": {"name": "check", "version": "1"}}'
    ask tools/call '{"name": "run_command", "arguments": {"command": "cat inside"}}'
    [[ $reply == *'"output":"made\n"'* ]]
}

try_serve() {
    # shellcheck disable=SC2016
    reply=$("$tideyard" serve --listen 0 -- sh -c \
        'curl -fsS -H "X-API-Key: $E2B_API_KEY" --json "{\"templateID\": \"base\"}" "$E2B_API_URL/sandboxes"')
    [[ $reply == *'"sandboxID"'* ]]
}

mkdir -p "$HOME/projects/$name"
cd "$HOME/projects/$name"
echo secret > ../outside
for command; do
    "try_$command"
done
echo "$name: $* work"
