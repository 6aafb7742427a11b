"""One module for each kind of project."""

from compat.scenarios import git, go, maven, mise, node, postgresql, python, rust, ssh

# In the order of their set-up: mise's shims go on PATH before nvm's Node.
_MODULES = python, node, maven, go, rust, mise, postgresql, ssh, git
SCENARIOS = {module.SCENARIO.name: module.SCENARIO for module in _MODULES}
