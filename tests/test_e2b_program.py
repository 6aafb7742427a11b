"""`tideyard serve -- CMD`"""

import json
import signal

import pytest

from harness.host import python
from harness.observe import PATIENCE

pytestmark = pytest.mark.only_as("user")
# The SDK is in a directory that the user may not be able to read.
CLIENT = """
import json, os, signal, sys, time, urllib.request
def call(method, path, body=None):
    url, key = os.environ["E2B_API_URL"] + path, {"X-API-Key": os.environ["E2B_API_KEY"]}
    request = urllib.request.Request(url, body and json.dumps(body).encode(), key, method=method)
    return json.load(urllib.request.urlopen(request))
"""


def serve(host, source):
    return [host.binary, "serve", "--", *python(CLIENT + source)]


def test_the_program_has_the_streams_and_gives_the_exit_code(host):
    create = 'print(input(), call("POST", "/v2/sandboxes", {"templateID": "base"})["sandboxID"])'
    result = host.outside(serve(host, f"{create}; sys.exit(7)"), input="made\n")
    word, id = result.out.split()
    assert (result.code, word, "e2b_" in result.err, id in result.err) == (7, "made", False, False)
    later = serve(host, f'print(call("POST", "/v2/sandboxes/{id}/connect")["sandboxID"])')
    assert host.outside(later).ok() == id


def test_the_programs_variables(host):
    env = {"E2B_DEBUG": "true", "E2B_API_KEY": "real", "MINE": "1", "TIDEYARD_TOKEN": "my-key"}
    env |= {"http_proxy": "http://127.0.0.1:1", "no_proxy": "a.test"}
    show = 'call("GET", "/volumes"); print(json.dumps(dict(os.environ)))'
    seen = json.loads(host.outside(serve(host, show), env=env).ok())
    assert (seen["E2B_API_KEY"], seen["MINE"], "E2B_DEBUG" in seen) == ("my-key", "1", False)
    assert seen["E2B_API_URL"] == seen["E2B_SANDBOX_URL"] == seen["E2B_VOLUME_API_URL"]
    assert (seen["no_proxy"].startswith("a.test,"), "SSL_CERT_FILE" in seen) == (True, True)


def test_exit_codes_are_a_shells(host):
    for command, code in (["missing"], 127), (["/"], 126), (["sh", "-c", "kill -9 $$"], 137):
        assert host.tideyard("serve", "--", *command).code == code


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_goes_to_the_program_which_can_still_call(host, number):
    source = f"""
signal.signal({number:d}, lambda *_: sys.exit(3 + len(call("GET", "/volumes"))))
print(flush=True); time.sleep(99)"""
    process = host.spawn(serve(host, source))
    process.stdout.readline()
    process.send_signal(number)
    assert process.wait(PATIENCE) == 3
