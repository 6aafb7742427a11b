//! Python contexts that keep their state.
