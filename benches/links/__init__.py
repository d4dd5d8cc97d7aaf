"""Cold loads over links of several kinds."""
