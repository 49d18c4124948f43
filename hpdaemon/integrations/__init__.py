"""One module for each framework. Each imports its framework, so nothing else may import it unasked."""
