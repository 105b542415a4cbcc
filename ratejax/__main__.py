"""`python -m ratejax` is the `ratejax` command."""

from ratejax.cli import main

if __name__ == "__main__":
    main()
