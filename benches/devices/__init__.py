"""Raw devices."""
