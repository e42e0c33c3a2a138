"""How a system is started and reached, in a process of its own or over HTTP."""
