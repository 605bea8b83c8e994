"""Matrix products, and the microkernel that every product shares."""
