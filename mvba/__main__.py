"""Runs the command line, as `python -m mvba`."""

import sys

from mvba.import_fallback import claim_names

if __name__ == "__main__":
    claim_names()
    from mvba.cli import main

    sys.exit(main())
