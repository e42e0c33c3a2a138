from Cython.Build import cythonize
from setuptools import setup

# Each module names its C sources and compiler flags in its own header.
setup(ext_modules=cythonize("apollia_core/**/*.pyx"))
