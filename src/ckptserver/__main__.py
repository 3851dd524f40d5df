import sys

from .cli.daemon.main import main

sys.exit(main())
