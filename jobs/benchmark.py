"""`feedbench run` with llm-data-bench's defaults, as a script for `ray job submit`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import feedbench

    sys.exit(feedbench.main(["run", "--by-epochs", *sys.argv[1:]]))
