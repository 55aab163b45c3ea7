"""`python -m morph_trl` and `accelerate launch -m morph_trl` are the `morph-trl` command."""

from morph_trl.cli.main import main

raise SystemExit(main())
