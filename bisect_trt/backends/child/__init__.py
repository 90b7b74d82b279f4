"""The code that runs in a worker process.

It may run in another interpreter, so it imports only numpy, the runtime and Polygraphy: never the rest of bisect-trt.
"""
