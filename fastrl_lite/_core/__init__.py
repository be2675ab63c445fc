"""The compiled inner loops, in Cython. Each module's `.pyi` stub shows what it offers to Python.

Bounds checks are compiled out, so every entry point validates sizes, offsets and keys before it touches memory.
`make sanitize` runs the tests of this package with bounds checks on and under the address sanitizer.
"""
