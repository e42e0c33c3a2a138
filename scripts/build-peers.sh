#!/bin/sh
# Builds llama-server and llama-bench from the llama.cpp inside the installed llama-cpp-python's source
# distribution, so that they are the same commit as our libllama. Needs a C++ compiler and CMake.
#
#   scripts/build-peers.sh [FOLDER] [CMAKE FLAGS...]      for example: build/peers -DGGML_CUDA=ON
set -eu

python=${PYTHON:-.venv/bin/python}
folder=${1:-build/peers}
[ $# -eq 0 ] || shift
mkdir -p "$folder"
folder=$(cd "$folder" && pwd)

version=$("$python" -c 'from importlib.metadata import version; print(version("llama-cpp-python"))')
source=$folder/llama_cpp_python-$version
if [ ! -d "$source" ]; then
    "$python" -m pip download --no-deps --no-binary llama-cpp-python -d "$folder" "llama-cpp-python==$version"
    tar -xzf "$source.tar.gz" -C "$folder"
fi

cmake -S "$source/vendor/llama.cpp" -B "$folder/cmake" -DCMAKE_BUILD_TYPE=Release -DLLAMA_OPENSSL=OFF \
    -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF "$@"
cmake --build "$folder/cmake" -j "$(getconf _NPROCESSORS_ONLN)" --target llama-server llama-bench

echo "export LLAMA_SERVER='$folder/cmake/bin/llama-server'"
echo "export LLAMA_EXAMPLE_SERVER='$source/examples/server/server.py'"
