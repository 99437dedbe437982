import sys

from pytest_njt.cli import main

sys.exit(main())
