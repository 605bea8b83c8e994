"""Writing TIR: values, loops and maths."""
