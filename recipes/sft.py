"""accelerate launch recipes/sft.py [--config FILE] [TRL's flags]; the same as `morph-trl sft`."""

import sys

from morph_trl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["sft", *sys.argv[1:]]))
