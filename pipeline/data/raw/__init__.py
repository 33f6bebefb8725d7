"""Raw files: finding them, and reading them as blocks of rows."""
