"""Cache directories of each format version, and how they are made."""
