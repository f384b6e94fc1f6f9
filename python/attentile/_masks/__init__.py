"""Custom masks."""
