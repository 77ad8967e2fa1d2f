"""The JSON Lines file that `export`, `purge` and `repair` write, and `import` reads."""
