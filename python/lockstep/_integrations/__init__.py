"""One module a framework. They use the public names only, so anyone could write another."""
