//! Installs packages, once, in sandboxes of their own.
