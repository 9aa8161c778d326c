"""GRPO's reward functions: finding them, calling them, and checking what they return."""
