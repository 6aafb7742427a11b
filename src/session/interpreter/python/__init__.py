"""The program of a Python context. It needs Python 3.9 and the standard library.

kernel.rs runs these files one after the other in a single scope, so they import each other only for
the type checker. The process starts no thread, so that it can be forked. So that it starts quickly,
it imports nothing that a plain cell does not need, and compiles the other files only on `load`.
"""
