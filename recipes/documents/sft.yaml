# accelerate launch recipes/sft.py --config recipes/documents/sft.yaml --dataset_name rows_with_documents.jsonl
# `python -m benchmarks.documents XQUAD_FILE` runs it on XQuAD, in 14 minutes on one thread.
# The answer is in the prompt for about 99% of held-out questions.
# The retrieval is fitted on all the rows. The 30 steps show the language model 60 of them.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
output_dir: output/documents-sft
components: document_module
template: qa
lora_dropout: 0.0
activation_checkpointing: false
learning_rate: 5.0e-4
per_device_train_batch_size: 2
gradient_accumulation_steps: 1
max_steps: 30
warmup_steps: 3
logging_steps: 5
