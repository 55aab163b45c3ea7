"""accelerate launch recipes/latent.py [--config FILE] [TRL's flags]; the same as `morph-trl latent`."""

import sys

from morph_trl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["latent", *sys.argv[1:]]))
