"""The programs of a Python context (kernel.py) and of a Jupyter kernel's (jupyter.py). They need
Python 3.9 and the standard library.

program.rs runs these files one after the other in a single scope, so they import each other only
for the type checker. A Python context starts no thread, so that it can be forked. So that it starts
quickly, it imports nothing that a plain cell does not need, and compiles the other files only on
`load`.
"""
