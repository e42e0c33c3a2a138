# Included into llama.cpp's project by `make`. llama-cpp-python forces the "common" helper
# library on and never loads it; it is about half of the compile time.
set(LLAMA_BUILD_COMMON OFF)
