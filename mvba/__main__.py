import sys

from mvba.siblings import claim_names

if __name__ == "__main__":
    claim_names()
    from mvba.cli import main

    sys.exit(main())
