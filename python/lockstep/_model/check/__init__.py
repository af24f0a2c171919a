"""Checks, by running a model, that a layout leaves its outputs and its gradient as they were.

Differences are never quite zero, and in a mixture of experts a rounding can flip a router's choice
and change a token a great deal. So a check measures the noise that it must allow for, looks at many
tokens, and finds a fault only if the fault shows in each of several attempts.
"""
