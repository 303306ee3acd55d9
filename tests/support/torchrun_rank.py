"""The program of each rank in `torchrun.plain_trl_on`."""

import gc
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    gc.disable()  # Until all is imported, which it would slow down.
    from support.torchrun import train_all

    gc.freeze()  # Each `train()` collects garbage, which takes half a second with all the imports in view.
    gc.enable()
    train_all(Path(sys.argv[1]), sys.argv[2])
    os._exit(0)  # gloo's threads now and then abort a process that is shutting down.
