"""Which nodes are at fault: confirm, scan, try the suspects, bisect and reduce."""
