"""`python -m gradstep`."""

from gradstep.recipes.cli import main

raise SystemExit(main())
