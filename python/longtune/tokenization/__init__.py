"""Turns rows into token ids and labels."""
