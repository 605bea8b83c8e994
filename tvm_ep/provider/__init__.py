"""All that knows ORT's plugin ABI.

ORT calls the C shim in `native/`, which calls `plugin`, which gives each session a `Provider`.
`graph` reads what ORT offers, `claims` chooses partitions, `builder` gets their code, and a
`Partition` hands it to the shim, which then runs it without Python.
"""
