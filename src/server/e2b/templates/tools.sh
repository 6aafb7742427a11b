# Adds those of the programs that E2B puts into every image which the SDKs' helpers and most templates count on.
# $1 has the hosts that may be reached. A template may well need none of them, so a failure is only reported.
missing=
for pair in bash:bash curl:curl git:git jq:jq less:less pgrep:procps socat:socat ss:iproute2; do
    command -v "${pair%:*}" >/dev/null || missing="$missing ${pair#*:}"
done
[ -n "$missing" ] || exit 0
[ -e /etc/ssl/certs/ca-certificates.crt ] || missing="$missing ca-certificates"

install() {
    if command -v apt-get >/dev/null; then
        apt-get -o Acquire::Retries=0 update &&
            DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "$@"
    else
        command -v apk >/dev/null && apk add --no-cache "$@"
    fi
}

# shellcheck disable=SC2086
[ -n "$1" ] && install $missing ||
    echo "tideyard: E2B adds these packages to an image, and they could not be fetched:$missing"
