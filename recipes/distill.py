"""accelerate launch recipes/distill.py [--config FILE] [TRL's flags]; the same as `morph-trl distill`."""

import sys

from morph_trl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["distill", *sys.argv[1:]]))
