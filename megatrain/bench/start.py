"""Where a run's process starts."""

import gc

if __name__ == "__main__":
    # The libraries' objects live as long as the process. Searching them for garbage takes a quarter of the import.
    gc.disable()
    from megatrain.bench.child import main

    gc.freeze()
    gc.enable()
    main()
