from glob import glob

from Cython.Build import cythonize
from setuptools import setup

# Each module names its C sources and compiler flags in its own header.
extensions = cythonize("apollia_core/**/*.pyx")
for extension in extensions:
    extension.sources = [path for pattern in extension.sources for path in sorted(glob(pattern))]
    # Python's own flags ask for debugging data, which is most of a module's size and slows its build.
    extension.extra_compile_args = [*extension.extra_compile_args, "-g0"]
    if "csrc" in extension.include_dirs:
        extension.depends += glob("csrc/**/*.h", recursive=True)

setup(ext_modules=extensions, options={"build_ext": {"parallel": True}})
