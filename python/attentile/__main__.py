import sys

from attentile._cli import main

sys.exit(main())
