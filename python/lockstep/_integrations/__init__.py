"""Connects Lockstep to other frameworks, with one module or package for each framework.

An integration uses Lockstep's public names wherever they will do, so that it can serve as an
example for another. It reaches the private names of its framework only through ``_upstream``.
"""
