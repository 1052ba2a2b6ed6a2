"""What the benchmarks share. Rivals' Pythons import it, so only `pair` needs another package."""
