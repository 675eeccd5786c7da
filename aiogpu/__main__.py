"""`python -m aiogpu` is the `aiogpu` command."""

import sys

from aiogpu._cli import main

if __name__ == "__main__":
    sys.exit(main())
