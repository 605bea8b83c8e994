"""All that a compiled model needs in order to run. Nothing here imports the compiler."""
