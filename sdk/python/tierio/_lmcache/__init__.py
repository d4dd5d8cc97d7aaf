"""The parts of the plug-ins that LMCache loads."""
