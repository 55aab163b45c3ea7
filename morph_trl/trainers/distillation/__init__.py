"""Distillation: the trainer and its config, the teacher, and the cache of the teacher's top logits."""
