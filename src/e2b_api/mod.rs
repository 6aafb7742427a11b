//! E2B's API, served from this machine.
