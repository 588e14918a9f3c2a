"""Known mistakes. Each module has one implementation, cut into steps, and ways to get one wrong.

A step is a field whose default is right, so a mistake is that implementation with a field changed.
"""
