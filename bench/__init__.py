"""Tideyard's benchmark. Start it with scripts/bench."""
