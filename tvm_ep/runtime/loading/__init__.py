"""Loading a program's code into this process."""
