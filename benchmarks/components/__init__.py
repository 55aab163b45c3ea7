"""Each component on its job, on a pretrained model, against LoRA of equal size and steps."""
