from glob import glob

from Cython.Build import cythonize
from setuptools import setup

# Each module names its C sources and compiler flags in its own header.
extensions = cythonize("apollia_core/**/*.pyx")
for extension in extensions:
    if any(source.startswith("csrc") for source in extension.sources):
        extension.depends += glob("csrc/**/*.h", recursive=True)

setup(ext_modules=extensions)
