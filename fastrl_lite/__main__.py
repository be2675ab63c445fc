import sys

from fastrl_lite.cli import main

if __name__ == "__main__":
    sys.exit(main())
