"""The networks of earlier saved formats, frozen. They only forecast."""
