"""``python -m leapwatch``."""

import sys

from leapwatch._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
