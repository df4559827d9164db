"""All that touches more than its own thread: imports, warnings, logs and the command's signals."""
