"""Running a recorded window again, under another plan, and leaving no trace."""
