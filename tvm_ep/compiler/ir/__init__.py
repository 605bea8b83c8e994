"""The compiler's own graph: symbolic sizes, scalar expressions, tensors and steps."""
