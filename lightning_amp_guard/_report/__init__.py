"""What users read: messages, charts and the incident log."""
