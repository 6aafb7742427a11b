"""A command with tests and dependencies, on an unpacked release of Go.

The modules are the suite's own, on a module proxy.
"""

from pathlib import Path

from compat.credentials import SECRET
from compat.downloads import CondaPrefix
from compat.lab import Lab
from compat.registries import GO
from compat.scenario import Scenario, Step

RELEASE = CondaPrefix("go-nocgo")
PROJECT = {
    "go.mod": "module example.test/greet\n\ngo 1.21\n",
    "main.go": """
        package main

        import (
            "fmt"

            "example.test/words"
        )

        func greeting() string { return words.Hello }

        func main() { fmt.Println(greeting()) }
    """,
    "main_test.go": """
        package main

        import "testing"

        func TestGreeting(t *testing.T) {
            if greeting() != "hello" {
                t.Fail()
            }
        }
    """,
}
TEST = "go test -vet=off -count=1 -v | grep -o 'PASS: TestGreeting'"


def program(word: str) -> str:
    return f'package main\n\nimport "os"\n\nfunc main() {{ os.Stdout.WriteString("{word}") }}\n'


def prepare(lab: Lab, project: Path) -> None:
    home = lab.home
    for name, source in {
        "words": 'package words\n\nconst Hello = "hello"\n',
        "marks": 'package marks\n\nconst Bang = "!"\n',
        "stamp": program("stamped"),
        "tally": program("tallied"),
    }.items():
        lab.registries.add_go_module(f"example.test/{name}", {f"{name}.go": source})
    home.prepend_path("go/bin")
    home.prepend_path(home.install(RELEASE.path / "go", "sdk/go", follow_links=True) / "bin")
    home.write_all(project, PROJECT)
    home.sh(
        f"""
        go telemetry off
        go env -w GOPROXY=http://{GO},https://dev:{SECRET}@other.test GONOSUMDB=example.test
        go install example.test/stamp@v1.0.0 && go get example.test/words@v1.0.0 && {TEST}
        git init -q && git add -A && git commit -qm 'First version'
        """,
        project,
    )


STEPS = (
    Step("find the tools", "go version; go env GOROOT; stamp", "sdk/go.*stamped"),
    Step("`go test` from the module cache", TEST, "PASS"),
    Step(
        "`go build`, stamped with the commit",
        "go build -o /tmp/greet; /tmp/greet; go version -m /tmp/greet | grep vcs",
        "hello.*vcs.revision",
    ),
    Step("`go get`", "go get example.test/marks@v1.0.0; cat go.sum", "marks v1", [GO]),
    Step("use it offline later", "go build example.test/marks; go mod verify", "verified"),
    Step("`go install`", "go install example.test/tally@v1.0.0; echo done", "done", [GO]),
    Step("run that tool later", "tally; stamp", "talliedstamped"),
)
SCENARIO = Scenario("go", prepare, STEPS, downloads=[RELEASE])
