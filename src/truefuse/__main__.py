"""`python -m truefuse`."""

import sys

from truefuse.cli import main

sys.exit(main())
