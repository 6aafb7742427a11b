"""Lets a process that multiprocessing spawns, and does not fork, use what the cells have defined.

Such a process imports the main script anew. Cells have none, so one is made of their imports,
functions and classes, and of the variables that those use.
"""

from __future__ import annotations

import ast
import os
import pickle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .kernel import Kernel
    from .link import attempt

DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# A definition may need a variable, and a variable a class, so what fails is tried once more.
MAIN_SCRIPT = """
import pickle as _pickle, sys as _sys
_sys.modules["__main__"] = _sys.modules[__name__]
_steps = {steps!r}
for _ in range(2):
    _steps, _pending = [], _steps
    for _name, _step in _pending:
        try:
            globals().update({{_name: _pickle.loads(_step)}}) if _name else exec(_step)
        except Exception:
            _steps.append((_name, _step))
"""


def main_script(kernel: Kernel) -> str:
    statements = [it for cell in kernel.definitions for it in ast.parse(cell).body]
    definitions = [it for it in statements if isinstance(it, DEFINITIONS)]
    used = {it.id for each in definitions for it in ast.walk(each) if isinstance(it, ast.Name)}
    defined = {getattr(it, "name", None) for it in definitions}
    names = sorted(used & kernel.namespace.keys() - defined - {"__name__"})
    values = [(name, attempt(pickle.dumps, kernel.namespace[name])) for name in names]
    lazy = "from __future__ import annotations\n" if kernel.futures else ""
    code = [("", lazy + ast.unparse(it)) for it in definitions]
    return MAIN_SCRIPT.format(steps=[it for it in values if it[1]] + code)


def share_definitions(kernel: Kernel, spawn: Any) -> None:
    original = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        import hashlib
        import tempfile

        data: dict[str, Any] = original(name)
        if "init_main_from_path" not in data and "init_main_from_name" not in data:
            script = main_script(kernel).encode()
            path = f"{tempfile.gettempdir()}/cells-{hashlib.sha256(script).hexdigest()[:16]}.py"
            if not os.path.exists(path):
                with tempfile.NamedTemporaryFile(delete=False) as file:
                    file.write(script)
                os.replace(file.name, path)
            data["init_main_from_path"] = path
        return data

    spawn.get_preparation_data = get_preparation_data
