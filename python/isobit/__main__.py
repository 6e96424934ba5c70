"""The `isobit` command."""

import signal
import sys

from . import _native


def main() -> int:
    """Run the command with this process's arguments, and give its exit code."""
    # The command has handlers of its own, which remove unfinished files.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    launcher = [sys.executable, "-P", "-m", "isobit"]
    return _native.main(sys.argv[1:], launcher, _native.__file__)


if __name__ == "__main__":
    sys.exit(main())
