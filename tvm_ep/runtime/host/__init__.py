"""All that knows the operating system or this CPU."""
