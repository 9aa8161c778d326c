"""This process's signals and standard streams, and a child process with a memory limit."""
