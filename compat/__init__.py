"""The compatibility suite. docs/compatibility.md has the method."""
