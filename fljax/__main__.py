"""`python -m fljax` is the `fljax` command."""

from fljax.cli.main import main

if __name__ == "__main__":
    main()
