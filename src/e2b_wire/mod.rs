//! What E2B's clients and servers say to each other.
