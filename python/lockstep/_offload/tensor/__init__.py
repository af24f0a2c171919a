"""The tensor subclass that replaces a parameter, and how it runs operators."""
