"""Has Python take the name of a sandbox's port, such as 3000-ID.localhost, for the loopback.

`tideyard serve` puts this on PYTHONPATH where the host's resolver does not know such names. Every
Python program then starts with it, so it imports little, and changes no other look-up.
"""

import _socket
import os
import sys

system_getaddrinfo = _socket.getaddrinfo


def is_port_name(host: object) -> bool:
    name = host.decode("latin-1") if isinstance(host, bytes) else host
    return (
        isinstance(name, str)
        and name.partition("-")[0].isdigit()
        and name.lower().endswith(".localhost")
    )


def getaddrinfo(host: object, *arguments: object, **options: object) -> object:
    host = "localhost" if is_port_name(host) else host
    return system_getaddrinfo(host, *arguments, **options)  # type: ignore[arg-type]


def run_shadowed_module() -> None:
    """Python imports only the first module of this name, and there may be another."""
    sys.path[:] = [it for it in sys.path if it != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


_socket.getaddrinfo = getaddrinfo  # type: ignore[assignment]
run_shadowed_module()
