"""Random ONNX models, run by graphc and judged by two oracles. docs/onnx.md says how to use it.

A family (``families/``) draws nodes into a ``Draft``. ``case`` makes a model and its feeds of that,
``engines`` runs it, ``judge`` compares the results within ``tolerance``, and ``workers`` keeps a
crash from ending the batch.
"""
