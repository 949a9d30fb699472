"""`python -m gradstep`."""

from gradstep.cli import main

raise SystemExit(main())
