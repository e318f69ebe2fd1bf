"""Integrations with transformers, PEFT and Lightning. Importing one of them imports its library."""
