import sys

from rmgr.main import main

sys.exit(main())
