import os
import sys

# `python -m` puts the working folder first, where a queue.py of the user's would hide Python's.
if not sys.flags.safe_path:
    sys.path[0] = os.path.dirname(os.__file__)

from mpiad.cli import main

sys.exit(main())
