"""Private names of PyTorch, in one file for each topic. Tested with torch 2.6 to 2.16."""
