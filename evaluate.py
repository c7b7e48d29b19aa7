"""`mvba evaluate`, from a checkout."""

import sys

from mvba.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
