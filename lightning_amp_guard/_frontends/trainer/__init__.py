"""The precision plugin, and Lightning's kinds of step."""
