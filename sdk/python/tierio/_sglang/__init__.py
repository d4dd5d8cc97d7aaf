"""The parts of the SGLang adapters. Every SGLang process imports this, so it imports nothing."""
