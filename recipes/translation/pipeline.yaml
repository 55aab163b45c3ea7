# morph-trl run translation [--data vi.jsonl ja.jsonl --test_data vi_test.jsonl ja_test.jsonl]
# A dense model and a mixture of experts with as many active parameters, on the same tokens. Then the mixture with half
# its experts removed, against one that is trained at that size. docs/results.md has the figures on Tatoeba.
task: translation
task_options: {train_size: 45000, test_size: 1000}
architecture_config:
  hidden_size: 256
  num_hidden_layers: 4
  num_attention_heads: 4
  vocab_size: 6000  # at this width the default of 16,000 would make the head most of the work
  tie_word_embeddings: true
  rope_parameters: {rope_type: default, rope_theta: 10000.0}
packing: true
max_length: 256
per_device_train_batch_size: 24
max_tokens_per_pass: 6144
activation_checkpointing: false
muon: true
dropout: 0.1
learning_rate: 5.0e-3
warmup_steps: 20
weight_decay: 0.2
adam_beta2: 0.95
num_train_epochs: 6
eval_fraction: 0.01
eval_steps: 0.5
logging_steps: 40
save_steps: 200
save_total_limit: 1
batch_size: 128
max_new_tokens: 64
num_beams: 4
stages:
  - sft: {name: dense, architecture: llama, architecture_config: {intermediate_size: 768}}
  - eval: {name: dense-eval}
  - sft: &mixture
      name: moe
      architecture: mixtral
      architecture_config: {intermediate_size: 192, num_local_experts: 16, num_experts_per_tok: 4}
      router_aux_loss_coef: 0.01
      balance_each_layer: true
  - eval: {name: moe-eval, against: dense-eval}
  - experts: {limit: 2000}
  - prune: {name: unhealed, start_from: moe, keep: 0.5, criterion: auto, limit: 2000}
  - eval: {against: moe-eval}
  - prune: {name: healed, start_from: moe, keep: 0.5, heal: true, limit: 16000}
  - eval: {against: moe-eval}
  - distill:
      name: distilled
      teacher_model_name_or_path: moe
      teacher_top_logits: 32
      num_train_epochs: 1
      per_device_train_batch_size: 256  # rows, as distillation does not pack them
      learning_rate: 1.5e-3
  - eval: {against: moe-eval}
  - sft:
      <<: *mixture
      name: small
      architecture_config: {intermediate_size: 192, num_local_experts: 8, num_experts_per_tok: 4}
  - eval: {against: moe-eval}
