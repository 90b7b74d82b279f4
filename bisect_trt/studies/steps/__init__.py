"""Does a model that is fed its own outputs stay right, step after step?"""
