"""Speed, memory and traffic, each as a ratio to a peer measured in the same run. Run with `make bench`."""
