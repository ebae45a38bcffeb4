"""The larger parts of single commands, which `--help` must not load."""
