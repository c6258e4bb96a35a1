import os
import sys

# `python -m` looks in the working directory first, where the model may have written a module.
if sys.path[0] == os.getcwd() and not __file__.startswith(os.path.join(sys.path[0], "stockade", "")):
    del sys.path[0]

from stockade.cli.main import main

main()
