"""The `tensorduct` command."""

import signal
import sys

from . import _native


def main() -> None:
    """Runs the command with this process's arguments, and exits."""
    # No Python code runs until the command ends, so Python's own handler would never act.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # With -P, a folder called tensorduct in the working directory is not taken for this package.
    launcher = [sys.executable, "-P", "-m", "tensorduct"]
    sys.exit(0 if _native.run_command(launcher, sys.argv[1:]) else 1)


if __name__ == "__main__":
    main()
