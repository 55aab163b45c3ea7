"""accelerate launch recipes/kto.py [--config FILE] [TRL's flags]; the same as `morph-trl kto`."""

import sys

from morph_trl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["kto", *sys.argv[1:]]))
