"""``tileops validate``, on this workspace by default."""

import sys
from pathlib import Path

from tileops.validator.command import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], default=Path(__file__).resolve().parent.parent))
