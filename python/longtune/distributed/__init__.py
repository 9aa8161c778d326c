"""Launches the ranks of a run on several devices, and connects them."""
