"""Private names and patches of other libraries, in one file for each library."""
