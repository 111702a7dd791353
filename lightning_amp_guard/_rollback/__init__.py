"""What a step changes, going back to before it, and the one read of its health."""
