"""The only package that knows llama.cpp's ABI."""
