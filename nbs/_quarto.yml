project:
  type: website
  output-dir: _docs

format:
  html:
    theme: default # the others load fonts from the network
    css: styles.css
    toc: true
    toc-expand: 1
    code-overflow: wrap
    tbl-colwidths: false
    grid:
      body-width: 980px

website:
  title: fastrl_lite
  page-navigation: true
  sidebar:
    style: docked
    search: true
    contents:
      - index.ipynb
      - section: Guides
        contents:
          - guides/off_policy.ipynb
          - guides/on_policy.ipynb
          - guides/other_learners.ipynb
          - guides/offline.ipynb
          - guides/games.ipynb
          - guides/language_models.ipynb
          - guides/scaling.ipynb
          - guides/crashes.ipynb
      - section: Concepts
        contents:
          - concepts/rows.ipynb
          - concepts/passes.ipynb
          - concepts/glossary.ipynb
      - section: Reference
        contents:
          - reference/api.ipynb
          - reference/envs.ipynb
          - reference/buffers.ipynb
          - reference/stores.ipynb
          - reference/datasets.ipynb
          - reference/cli.ipynb
          - reference/formats.ipynb
          - reference/limits.ipynb
          - reference/benchmarks.ipynb
          - reference/switching.ipynb
          - reference/contributing.ipynb
