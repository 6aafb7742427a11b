"""The back ends that the behaviour tests run on. A new one is a class here, listed in `BACKENDS`.

A test runs on native alone unless it is marked `portable`. `requires` then names the traits that it
needs, and it is not generated for a back end that lacks one.
"""

import contextlib
from pathlib import Path

import pytest

from harness import modal_service
from harness.cluster import Cluster
from harness.e2b_service import Chaos, Proxy, Service, variables
from harness.engines import Engine
from harness.host import remove_tree
from harness.images import DEBIAN, DEBIAN_NAME, save_debian
from harness.observe import PATIENCE
from harness.users import find_user

TRAITS = {
    "native": "it is the native back end, or the test never reaches a back end",
    "bulk": "a debug build moves hundreds of megabytes to it in seconds",
    "container": "`host.backend.engine` is the Docker or Podman that runs it",
    "cpu_limit": "`--cpus` is enforced, where it would otherwise be refused",
    "ends_with_tideyard": "a sandbox ends at once if Tideyard is killed, and has no lease",
    "fork_limit": "a fork past `--max-processes` fails, where the guest would otherwise kill",
    "host_paths": "the workspace and the home keep their paths on the host",
    "host_programs": "the host's system directories and toolchains are inside",
    "mounts": "the workspace, roots, homes and volumes are the host's own files, not copies",
    "transparent_gateway": "programs reach allowed hosts without proxy variables",
}


class Backend(contextlib.ExitStack):
    """One way to run sandboxes. It is started for its first test, and stopped after its last."""

    id = None  # In the names of tests.
    name = None  # For `--backend`.
    isolation = None  # As `workspace_info` gives it.
    is_plain = False  # It needs no rig, and gets the tests that are not `portable` too.
    is_second_engine = False  # To save time, tests marked `any_engine` are then left out.
    runs_one_in = 1  # Of the portable tests, unless `--backend` names it. With 0, it has none.
    traits = frozenset()
    user_name = "user"

    def __init__(self, directory):
        super().__init__()
        self.user = find_user(self.user_name)

    def settings(self):
        """The config file that selects it."""
        return f'backend = "{self.name}"\n'

    def attach(self, host):
        """Makes it the default of a new host, so that every command of Tideyard's uses it."""
        host.write(Path(host.env["XDG_CONFIG_HOME"], "tideyard/config.toml"), self.settings())

    def enter(self, lab):
        """Makes it reachable from a test's own network."""

    def views(self, host):
        """Directories of the host, the innermost first, and where each appears inside."""
        return {host.workspace: Path("/workspace"), host.home: Path("/home/user")}


class Native(Backend):
    id = "user"
    name = "native"
    isolation = "namespaces"
    is_plain = True
    traits = TRAITS.keys() - {"container"}

    def settings(self):
        return ""

    def attach(self, host):
        pass

    def views(self, host):
        return {}


class NativeAsRoot(Native):
    id = user_name = "root"


class Image(Backend):
    """The native back end on the containers' image, for a user with subordinate ids."""

    id = "image"
    name = "native"
    isolation = "namespaces"
    runs_one_in = 40
    traits = Native.traits - {"host_paths", "host_programs", "native"}

    def __init__(self, directory):
        super().__init__(directory)
        if not DEBIAN.exists():
            pytest.skip("needs the image that scripts/image builds")
        directory.mkdir()
        self.directory, self.reference = directory, None
        self.user = self.choose_ids()
        self.user.own(directory)
        self.callback(remove_tree, directory)

    def choose_ids(self):
        return self.user.with_subordinate_ids(self.directory / "etc")

    def settings(self):
        return f'image = "{self.reference}"\n'

    def attach(self, host):
        """Every host's store has a link to one directory of images, so that is filled once."""
        shared = host.mkdir(self.directory / "images", mode=0o700)
        host.symlink(Path(host.env["XDG_DATA_HOME"], "tideyard/images"), shared)
        if not self.reference:
            file = self.directory / "debian.tar"
            host.tideyard("pull", save_debian(file), timeout=10 * PATIENCE).ok()
            file.unlink()
            self.reference = DEBIAN_NAME
        super().attach(host)


class ImageWithOneId(Image):
    id = "image-one-id"
    runs_one_in = 0

    def choose_ids(self):
        return self.user.with_subordinate_ids(self.directory / "etc", count=0)


class ImageAsRoot(Image):
    id = "image-root"
    runs_one_in = 0
    user_name = "root"

    def choose_ids(self):
        return self.user


class Container(Backend):
    isolation = "container"
    traits = frozenset(
        {"bulk", "container", "cpu_limit", "ends_with_tideyard", "fork_limit", "mounts"}
    )
    socket_variable = None

    def __init__(self, directory):
        super().__init__(directory)
        self.engine = self.enter_context(Engine(self.id, directory))

    def attach(self, host):
        super().attach(host)
        host.env[self.socket_variable] = self.engine.url
        host.callback(self.engine.assert_no_container)


class Docker(Container):
    """The daemon is root's, and the user is in the group that may use it."""

    id = name = "docker"
    runs_one_in = 12
    socket_variable = "DOCKER_HOST"


class Podman(Container):
    id = name = "podman"
    is_second_engine = True
    runs_one_in = 32
    user_name = "root"
    socket_variable = "CONTAINER_HOST"


class RootlessPodman(Podman):
    """No cgroup is delegated to its user, so it ignores every limit."""

    id = "podman-rootless"
    traits = Podman.traits - {"cpu_limit", "fork_limit"}
    user_name = "user"


class Kubernetes(Backend):
    """Tideyard has only the role in deploy/, in a namespace that enforces `restricted`."""

    id = name = "kubernetes"
    isolation = "container"
    runs_one_in = 48
    traits = frozenset({"cpu_limit"})

    def __init__(self, directory):
        super().__init__(directory)
        self.cluster = self.enter_context(Cluster(directory))

    def attach(self, host):
        super().attach(host)
        kubeconfig = host.write(host.root / "kubeconfig", self.cluster.door.kubeconfig())
        host.env["KUBECONFIG"] = str(kubeconfig)
        host.callback(self.cluster.clear)

    def enter(self, lab):
        lab.serve(self.cluster.door.handle, "127.0.0.1", self.cluster.door.port)


class E2b(Backend):
    """`tideyard serve` stands in for the service. It has no network, so all goes by our gateway."""

    id = name = "e2b"
    isolation = "unknown"
    runs_one_in = 10
    choose_fault = None

    def __init__(self, directory):
        super().__init__(directory)
        self.directory = directory
        self.service = self.proxy = None

    def settings(self):
        return super().settings() + 'network-mode = "proxy"\n'

    def attach(self, host):
        super().attach(host)
        if not self.service:
            self.service = self.enter_context(Service(host.binary, self.directory, self.user))
            self.proxy = self.enter_context(Proxy(self.service.port, self.choose_fault))
        self.port = (self.proxy if self.choose_fault else self.service).port
        host.env |= variables(self.port)
        # What a Tideyard that was killed has left would last for minutes.
        host.callback(self.service.clear)
        host.callback(self.proxy.requests.clear)

    def enter(self, lab):
        lab.serve(self.proxy.handle, "127.0.0.1", self.port)


class FaultyE2b(E2b):
    """The same through a proxy that injects 429s, 502s and cut streams."""

    id = "e2b-faulty"
    is_second_engine = True
    runs_one_in = 24
    choose_fault = Chaos()


class Modal(Backend):
    """A stand-in for the service. It has no network, so all goes by our gateway."""

    id = name = "modal"
    isolation = "unknown"
    runs_one_in = 24

    def __init__(self, directory):
        super().__init__(directory)
        self.directory = directory
        self.service = None

    def settings(self):
        return super().settings() + 'network-mode = "proxy"\n'

    def attach(self, host):
        super().attach(host)
        if not self.service:
            self.service = self.enter_context(
                modal_service.Service(host.binary, self.directory, self.user)
            )
        host.env |= self.service.variables()
        host.callback(self.service.reset)

    def enter(self, lab):
        lab.serve(self.service.adopt, "127.0.0.1", self.service.port)


class FaultyModal(Modal):
    """The same with UNAVAILABLE replies, cut streams and connections, and tokens that expire."""

    id = "modal-faulty"
    is_second_engine = True
    runs_one_in = 48
    choose_fault = modal_service.Chaos()

    def attach(self, host):
        super().attach(host)
        self.service.choose, self.service.cloud.token_life = self.choose_fault, 0.2


KINDS = NativeAsRoot, Native, Docker, Podman, RootlessPodman, Kubernetes, E2b, FaultyE2b
KINDS += Modal, FaultyModal, Image, ImageWithOneId, ImageAsRoot
BACKENDS = {kind.id: kind for kind in KINDS}
