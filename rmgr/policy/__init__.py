"""When jobs stop and resume, the expression language and windows. No I/O."""
