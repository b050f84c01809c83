"""The `uv` and `conda` commands of local nodes that an earlier release created run this module by its name."""

import sys

from skyiac.targets.local.fetch import main

main(sys.argv[1])
