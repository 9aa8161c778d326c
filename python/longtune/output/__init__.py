"""What a run shows and writes: the terminal, the loggers, generated answers and the chat."""
