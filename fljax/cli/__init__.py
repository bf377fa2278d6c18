"""The `fljax` command: flags and sub-commands, with no logic of its own."""
