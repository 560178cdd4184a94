import sys

from ferrule._cli import main

sys.exit(main())
