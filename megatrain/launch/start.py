"""Where a run's process starts."""

import gc

from megatrain.launch.environment import quiet_torchao

if __name__ == "__main__":
    quiet_torchao()
    # The libraries' objects live as long as the process. Searching them for garbage takes a quarter of the import.
    gc.disable()
    from megatrain.launch.child import main

    gc.freeze()
    gc.enable()
    main()
