"""The parts of the vLLM adapters. Every vLLM process imports this, so it imports nothing."""
