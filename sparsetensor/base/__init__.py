"""Small jobs that every layer shares: argument checks, names, text, format versions and host staging."""
