"""What a Hugging Face model costs on its way from a folder, through fine-tuning, to a folder."""
