"""accelerate launch recipes/grpo.py [--config FILE] [TRL's flags]; the same as `morph-trl grpo`."""

import sys

from morph_trl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["grpo", *sys.argv[1:]]))
