//! What a sandbox uses, and freezing it.
