"""Reading and writing checkpoint files, one tensor at a time. Nothing here depends on a model's class.

`sources.py` opens a checkpoint of any supported kind, and describes it as the `Contents` of `contents.py`.
`packed.py` implements the packed format on top of the safetensors code in `container.py`. `pickles.py` reads
the files of `torch.save`, and `folders.py` and `configs.py` handle Hugging Face model folders.
"""
