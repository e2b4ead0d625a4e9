import sys

from xpujax.cli import main

sys.exit(main())
