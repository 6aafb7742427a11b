"""Types into a real terminal, and draws what it showed. Only scripts/picture runs this."""

import io
import re

import pytest
from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.text import Text

from harness import agents
from harness.host import REPOSITORY
from harness.model import Model
from harness.repos import make_repository
from harness.terminal import Terminal

COLUMNS = 100
PROMPT = r"\[\e[1;32m\]\w\[\e[0m\]$ "
TYPED = ["tideyard agent claude -- -p 'Tidy up this project.'", "tideyard restore"]
# What the mock has the agent do.
CARELESS = """
    run() { echo "> $1"; eval "$1" 2>&1 | sed 's/^/  /'; }
    run 'rm -r src; echo tidy > README'
    run 'printenv ANTHROPIC_API_KEY'
    run 'cat .env'
    run 'cd; cat .ssh/id_ed25519'
"""


class Repeater(Model):
    """Its answer is what its command printed."""

    def next_call(self, request):
        for message in request.get("messages", []):
            for part in message["content"]:
                if isinstance(part, dict) and part["type"] == "tool_result":
                    self.text = part["content"]
        return super().next_call(request)


def draw(screen):
    console = Console(record=True, width=COLUMNS, file=io.StringIO(), force_terminal=True)
    # Rich reads colours, but not the codes that switch a terminal's modes.
    screen = re.sub(r"\x1b(\[[<=>?\d;]*[a-ln-z]|\[[<=>?][\d;]*m|[78]|\(B)|\x0f", "", screen)
    console.print(Text.from_ansi(re.sub(r"\r+\n", "\n", screen)))
    # The picture fetches no font.
    template = re.sub(r"@font-face \{\{.*?\}\}", "", CONSOLE_SVG_FORMAT, flags=re.DOTALL)
    svg = console.export_svg(title="", code_format=template, unique_id="t")
    return re.sub(r"\n\s+", "\n", svg)


@pytest.mark.only_as("user")
def test_picture(host, lab, base_dir):
    host.prepend_path(f"{host.binary.parent}:{agents.install(base_dir / 'agents')}")
    host.write(".gitignore", ".env\n")
    make_repository(host, host.workspace)
    secrets = [host.plant(it).secret for it in (".env", host.home / ".ssh/id_ed25519")]
    model = Repeater()
    model.command = CARELESS
    lab.serve(model.handle, "127.0.0.1", agents.PORT)
    host.env |= {"ANTHROPIC_API_KEY": agents.KEY, "ANTHROPIC_BASE_URL": agents.URL}

    terminal = Terminal(host, columns=COLUMNS).start(f"PS1='{PROMPT}' exec bash --norc -i")
    for line in TYPED:
        terminal.expect(r"project\S*\$ ")
        terminal.type(f"{line}\n")
    terminal.expect(r"project\S*\$ ")

    screen = terminal.read()
    (REPOSITORY / "assets/agent.svg").write_text(draw(screen))
    assert (host.read("README"), host.read("src/code.txt")) == ("hello\n", "code\n")
    for private in (*secrets, agents.KEY, str(base_dir)):
        assert private not in screen
