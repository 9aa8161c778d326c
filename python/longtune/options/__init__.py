"""Config files, and the options that the engine has parsed."""
