"""Three pooled nodes under load and faults, with every byte checked."""
