"""Short forms for `run_code`. `server` is a client, or a sandbox that one has launched."""

import base64
import textwrap


def cell(server, code, **arguments):
    return server.call("run_code", code=textwrap.dedent(code), **arguments)


def value(server, code, **arguments):
    """Runs a cell that must succeed, and returns its last expression's text."""
    result = cell(server, code, **arguments)
    assert (result["error"], result["running"]) == (None, False), result
    return result["result"]


def replies(server, first, **arguments):
    """A reply, and those that follow it until the cell has ended."""
    found = [first]
    while found[-1]["running"]:
        found.append(server.call("run_code", context=found[-1]["context"], **arguments))
    return found


def with_pictures(server, code, **arguments):
    """A cell's reply, and the files of its pictures."""
    call = server.begin("run_code", {"code": textwrap.dedent(code), **arguments})
    images = [part for part in call.request.result()["content"] if part["type"] == "image"]
    assert all(image["mimeType"] == "image/png" for image in images)
    return call.data(), [base64.b64decode(image["data"]) for image in images]


def size_of(png):
    assert png.startswith(b"\x89PNG")
    return int.from_bytes(png[16:20]), int.from_bytes(png[20:24])
