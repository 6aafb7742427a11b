"""Each group is a module whose `measure` yields rows. They run in this order."""

from collections.abc import Callable, Iterator

from bench.groups import (
    checkpoints,
    commands,
    containers,
    control,
    crowd,
    e2b,
    fleet,
    git,
    images,
    kubernetes,
    memory,
    network,
    python,
    secrets,
    startup,
    throughput,
    wrap,
)
from bench.lab import Lab
from bench.rows import Row

GROUPS: dict[str, Callable[[Lab], Iterator[Row]]] = {
    "startup": startup.measure,
    "commands": commands.measure,
    "throughput": throughput.measure,
    "git": git.measure,
    "memory": memory.measure,
    "network": network.measure,
    "secrets": secrets.measure,
    "fleet": fleet.measure,
    "crowd": crowd.measure,
    "control": control.measure,
    "python": python.measure,
    "e2b": e2b.measure,
    "wrap": wrap.measure,
    "containers": containers.measure,
    "images": images.measure,
    "kubernetes": kubernetes.measure,
    "checkpoints": checkpoints.measure,
}
