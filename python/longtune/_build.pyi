"""What the compiled modules were built against. CMake writes the module."""

TORCH_VERSION: str
