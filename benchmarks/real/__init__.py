"""The headline benchmarks: published models, with their own weights, vocabularies and heads."""
