"""The three monitors, as Lightning callbacks."""
