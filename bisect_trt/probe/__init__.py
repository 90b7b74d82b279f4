"""The only way to a backend: a request gives a result, which is then judged against the reference."""
