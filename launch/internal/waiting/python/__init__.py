"""The observer, which runs inside each rank and reports to the launcher.

The launcher copies these files to the rank's node, where Lockstep's Python package may not be
installed. So they import only the standard library, and find torch in ``sys.modules``. The
rank's Python may be older than the package supports, so type aliases exist only for type checkers.
"""
