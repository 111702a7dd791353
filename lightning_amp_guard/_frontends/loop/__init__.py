"""`AmpGuard`, the front end for a hand-written loop. Nothing in this folder needs Lightning."""
