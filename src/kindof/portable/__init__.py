"""Image input and post-processing, shared by the library and by exported models.

`export` copies this package and `errors`. Its modules therefore use relative imports, depend only on NumPy
and Pillow, and are configured by JSON-serializable data.
"""
