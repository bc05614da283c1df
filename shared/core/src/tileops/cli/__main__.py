"""``python -m tileops.cli``."""

import sys

from tileops.cli import main

sys.exit(main())
