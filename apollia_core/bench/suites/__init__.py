"""One module for each name in `command.SUITES`: `run(report, **options)`, and any click `OPTIONS`."""
