"""`python -m inspector`, which is how torchrun starts the command."""

import sys
import sysconfig

if __name__ == "__main__":
    if not sys.flags.safe_path:
        # As for the installed command, so that no module of the current folder hides one of ours.
        sys.path[0] = sysconfig.get_path("scripts")
    from inspector.cli import main

    sys.exit(main())
