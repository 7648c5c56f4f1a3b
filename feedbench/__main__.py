"""`python -m feedbench`."""

import sys

from feedbench import main

sys.exit(main())
