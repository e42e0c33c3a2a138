"""Fails on an import cycle between modules. import-linter misses those through a package's `__init__`."""

import graphlib
import sys

import grimp

graph = grimp.build_graph("apollia_core", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    sys.exit("Import cycle: " + " -> ".join(reversed(error.args[1])))
