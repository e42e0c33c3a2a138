"""The other libraries and servers that the suites measure."""
