"""The networks of saved formats 1 to 3, frozen. They forecast and export, and don't train."""
