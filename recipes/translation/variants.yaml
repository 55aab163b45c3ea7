# morph-trl run translation/variants --data vi.jsonl ja.jsonl [--bf16]
# What a mixture of experts needs: short runs with equal active parameters, which each change one thing. Without
# `--test_data` they are scored on pairs held out from `--data`, so settings may be chosen by them.
task: translation
task_options: {train_size: 45000, test_size: 500}
architecture_config:
  {hidden_size: 128, num_hidden_layers: 4, num_attention_heads: 4, vocab_size: 6000, tie_word_embeddings: true,
   rope_parameters: {rope_type: default, rope_theta: 10000.0}}
packing: true
max_length: 256
per_device_train_batch_size: 16
max_tokens_per_pass: 4096
activation_checkpointing: false
muon: true
learning_rate: 6.0e-3
warmup_steps: 20
weight_decay: 0.1
adam_beta2: 0.95
num_train_epochs: 2
eval_fraction: 0.02
eval_strategy: epoch
logging_steps: 40
save_strategy: "no"
batch_size: 256
max_new_tokens: 64
stages:
  - sft: &dense {name: dense, architecture: llama, architecture_config: {intermediate_size: 384}}
  - eval: {name: dense-eval}
  - sft: {<<: *dense, name: dense-rate, learning_rate: 1.2e-2}
  - eval: {against: dense-eval}
  - sft: {<<: *dense, name: dense-tokenizer, architecture_config: {intermediate_size: 384, vocab_size: 12000}}
  - eval: {against: dense-eval}
  - sft: &pooled
      name: pooled
      architecture: mixtral
      architecture_config: {intermediate_size: 192, num_local_experts: 8, num_experts_per_tok: 2}
      router_aux_loss_coef: 0.01
  - eval: {against: dense-eval}
  - experts: {limit: 500}
  - sft: &balanced {<<: *pooled, name: balanced, balance_each_layer: true}
  - eval: {against: dense-eval}
  - experts: {limit: 500}
  - sft: {<<: *balanced, name: balanced-rate, learning_rate: 1.2e-2}
  - eval: {against: dense-eval}
  - sft:
      <<: *balanced
      name: finer
      architecture_config: {intermediate_size: 96, num_local_experts: 16, num_experts_per_tok: 4}
  - eval: {against: dense-eval}
  - sft:  # Granite 4 without its recurrent layers is a Mixtral with a shared expert
      <<: *balanced
      name: shared
      architecture: granitemoehybrid
      architecture_config:
        {intermediate_size: 96, num_local_experts: 14, num_experts_per_tok: 2, shared_intermediate_size: 192,
         layer_types: [attention, attention, attention, attention], position_embedding_type: rope,
         attention_multiplier: 0.177, mamba_n_heads: 4}
  - eval: {against: dense-eval}
