"""`python -m inspector`, which is how torchrun starts the command."""

import sys

from inspector.cli import main

if __name__ == "__main__":
    sys.exit(main())
