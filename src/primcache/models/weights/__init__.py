"""Packing a model's weights, watching them, and storing them.

`frozen` and `freezing` belong here too, but stored pickles name them where they are.
"""
