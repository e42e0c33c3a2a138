import sys

try:
    from apollia_core.bench.command import main

    main(prog_name="python -m apollia_core.bench")
except ModuleNotFoundError as error:
    sys.exit(f"{error}. The benchmarks need: pip install 'apollia_core[bench]'")
