import sys

from longtune.cli import main

sys.exit(main())
