import sys

from l3agent.cli.main import main

sys.exit(main())
