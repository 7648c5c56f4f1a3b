"""Prints the seconds that each epoch of an exported script takes.

python -m benchmarks.exported SCRIPT EPOCHS
"""

import json
import runpy
import sys
from contextlib import redirect_stdout

from benchmarks.common import timed
from feedbench import helpers

if __name__ == "__main__":
    seconds = []
    with redirect_stdout(sys.stderr):
        loader = runpy.run_path(sys.argv[1])["make_loader"]()
        for epoch in range(int(sys.argv[2])):
            helpers.set_epoch(loader, epoch)
            seconds.append(timed(lambda: sum(1 for _ in loader)))
    print(json.dumps(seconds))
