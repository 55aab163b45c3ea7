site_name: morph-trl
site_description: Fast, checked post-training of small language models on TRL
strict: true
theme:
  name: material
  font: false
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Your own job:
      - classify.md
      - serving.md
  - Train:
      - training.md
      - rewards.md
      - distillation.md
      - data.md
      - templates.md
      - models.md
      - doctor.md
      - resuming.md
      - scaling.md
  - Measure and ship:
      - tasks.md
      - evaluation.md
      - choosing.md
      - pipelines.md
      - shipping.md
  - Beyond LoRA:
      - scratch.md
      - translation.md
      - experts.md
      - morph.md
      - components.md
      - tools.md
      - documents.md
      - media.md
      - latent.md
  - Figures:
      - results.md
      - performance.md
  - Develop:
      - architecture.md
      - extending.md
      - api.md
