site_name: prefect-finetune
site_description: Fine-tune Hugging Face models on your own machines, with Prefect.
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

nav:
  - Start:
      - index.md
      - installing.md
      - tutorial.md
      - coming-from.md
  - Train a model:
      - auto.md
      - data.md
      - labelling.md
      - decisions.md
      - language-models.md
      - preference.md
      - rewards.md
      - forgetting.md
      - entities.md
      - seq2seq.md
      - embeddings.md
      - sweeps.md
      - trackers.md
  - Use a model:
      - production.md
      - predicting.md
      - serving.md
      - promotion.md
      - exporting.md
      - python.md
      - examples.md
  - Choose where it runs:
      - targets.md
      - docker.md
      - aws.md
      - clouds.md
      - kubernetes.md
      - clusters.md
      - selftest.md
  - Concepts:
      - running.md
      - training.md
      - memory.md
      - store.md
      - guarantees.md
  - Reference:
      - reference.md
      - results.md
      - api.md
      - models.md
      - troubleshooting.md
      - benchmarks.md
  - Contribute:
      - architecture.md
      - testing.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options: {show_source: false, show_bases: false, show_root_toc_entry: false, separate_signature: true, show_signature_annotations: true}
