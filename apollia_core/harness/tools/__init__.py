"""What a tool is, how a function becomes one, and where long results go."""
