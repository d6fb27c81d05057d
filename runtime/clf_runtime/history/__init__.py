"""The event history in SQLite: its schema, writes, retention and queries."""
