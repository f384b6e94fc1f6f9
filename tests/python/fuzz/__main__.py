import sys
from pathlib import Path

if __name__ == "__main__":
    # The package and the tests' helpers lie in the folder above.
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from fuzz.command import main

    sys.exit(main())
