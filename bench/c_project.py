"""A generated C project: many small files, each with headers to find and code to optimise."""

from pathlib import Path

FUNCTIONS_IN_A_FILE = 8
HEADERS = "".join(f"#include <{name}.h>\n" for name in ("math", "stdio", "stdlib", "string"))
# With -pipe, it makes no difference which file system holds /tmp.
MAKEFILE = """\
CFLAGS = -O2 -pipe
program: $(patsubst %.c,%.o,$(wildcard *.c))
\t$(CC) -o $@ $^
"""
FUNCTION = """
int {name}(int n) {{
    int values[64], ordered = 1;
    for (int i = 0; i < 64; i++) values[i] = (i * {seed} + n) % 251;
    for (int i = 1; i < 64; i++)
        for (int j = i; j > 0 && values[j - 1] > values[j]; j--) {{
            int moved = values[j];
            values[j] = values[j - 1];
            values[j - 1] = moved;
        }}
    for (int i = 1; i < 64; i++) ordered &= values[i - 1] <= values[i];
    return ordered;
}}
"""


def generate(directory: Path, files: int) -> str:
    """Returns what the program will print."""
    directory.mkdir(exist_ok=True)
    (directory / "Makefile").write_text(MAKEFILE)
    names: list[str] = []
    for file in range(files):
        source = HEADERS
        for _ in range(FUNCTIONS_IN_A_FILE):
            names.append(f"sort_{len(names)}")
            source += FUNCTION.format(name=names[-1], seed=len(names))
        (directory / f"part_{file}.c").write_text(source)
    declarations = "".join(f"int {name}(int);\n" for name in names)
    total = " + ".join(f"{name}(7)" for name in names)
    main = f'int main(void) {{ printf("%d", {total}); }}\n'
    (directory / "main.c").write_text(HEADERS + declarations + main)
    return str(len(names))


def clean(directory: Path) -> None:
    for product in (directory / "program", *directory.glob("*.o")):
        product.unlink(missing_ok=True)
