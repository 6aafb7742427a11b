"""Times ipykernel through its own client. It runs in the environment that has the two.

Each line of stdin is `start` or `cell`, and is answered with the seconds and the pid.
"""

import sys
import time
from importlib import import_module
from typing import Any

CELL = "6 * 7"


def run_cell(client: Any) -> None:
    messages: list[Any] = []
    client.execute_interactive(CELL, output_hook=messages.append, timeout=60)
    results = [it["content"]["data"] for it in messages if it["msg_type"] == "execute_result"]
    if results != [{"text/plain": "42"}]:
        sys.exit(f"ipykernel answered {results}")


def main() -> None:
    start_new_kernel = import_module("jupyter_client.manager").start_new_kernel
    manager = client = None
    try:
        for line in sys.stdin:
            if line == "start\n" and manager and client:
                client.stop_channels()
                manager.shutdown_kernel(now=True)
            start = time.perf_counter()
            if line == "start\n":
                manager, client = start_new_kernel(kernel_name="python3")
            else:
                run_cell(client)
            print(time.perf_counter() - start, manager and manager.provisioner.pid, flush=True)
    finally:
        if manager:
            manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    main()
