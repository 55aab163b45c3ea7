"""accelerate launch recipes/dpo.py [--config FILE] [TRL's flags]; the same as `morph-trl dpo`."""

import sys

from morph_trl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["dpo", *sys.argv[1:]]))
