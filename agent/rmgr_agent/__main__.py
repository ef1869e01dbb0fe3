import sys

from rmgr_agent.main import main

sys.exit(main())
