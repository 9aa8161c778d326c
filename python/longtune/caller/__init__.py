"""What a caller in Python gives a run: its rows, its functions, and a Trainer's orders."""
