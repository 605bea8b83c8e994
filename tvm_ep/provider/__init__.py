"""All that knows ORT's plugin ABI.

ORT calls the C shim in `runtime/native/`, which calls `plugin`, which gives each session a
`Provider`. `graph` reads what ORT offers, `build` chooses partitions and gets their code, and a
`Partition` hands it to the shim, which then runs it without Python.
"""
